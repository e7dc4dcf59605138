"""The jobs of a worker that takes turns with another, in a gate or a tradeoff."""

import hashlib
import math
import os
import platform
import time
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from steadybench.config.scenario import InferenceConfig
from steadybench.config.schema import locate
from steadybench.core.result import Rank
from steadybench.measure.session import Session
from steadybench.scenarios.inference import Inference
from steadybench.system import processes
from steadybench.system.cpu import CpuWatch

# Both sides go on warming alike during the turns, and the median over the turns ignores the early ones.
_WARMUP_CALLS = 2
_SETTLE_SECONDS, _REST_SECONDS = 0.05, 0.1  # a thread pool spins for a moment after its work, and that is harmless
_SAMPLE_VALUES = 256


class _Turns(Inference):
    timing: ExitStack
    stints: list[int]  # the calls in each


def score(session: Session) -> Rank:
    """A trial for its scores. One that measures drift makes no more timed calls than it must."""
    config = session.experiment.scenario
    if isinstance(config, InferenceConfig):
        config.warmup_runs = 0
        config.latency = config.memory = config.efficiency = config.profile = False
    record: Rank = locate(config.implementation)(session).run()
    return record


def begin(session: Session, memory: bool) -> dict[str, Any]:
    """Load the model and warm it up."""
    scenario = session.scenario = _Turns(session)
    config = scenario.config
    config.memory = config.memory and memory
    if config.warmup_runs == "auto":
        config.warmup_runs = _WARMUP_CALLS
    scenario.start()
    scenario.stints = []
    scenario.timing = session.cleanup.enter_context(ExitStack())
    scenario.timing.enter_context(scenario.engine.watching())
    anonymous = processes.own_memory("RssAnon")
    return {
        "host": platform.node(),
        "pid": os.getpid(),
        "call": min([scenario.first_call["latency"], *scenario.warmup]),
        # Weights that are mapped from a file are not anonymous memory.
        "held": max(anonymous, scenario.engine.weight_bytes() if scenario.engine.device.type == "cpu" else 0),
    }


def burst(session: Session, calls: int) -> None:
    scenario: _Turns = session.scenario
    scenario.calls += [scenario.loop.call() for _ in range(calls)]


def stint(session: Session, calls: int, seconds: float) -> None:
    """A turn of at least this many calls, which goes on until the calls of all turns so far have taken `seconds`."""
    scenario: _Turns = session.scenario
    watch = CpuWatch()
    made = scenario.loop.measure(calls, max(0, seconds - sum(call["latency"] for call in scenario.calls)))
    use: Any = watch.use()
    before: Any = scenario.cpu or {}
    for key in before.keys() - {"cores"}:
        use[key] = None if None in (use[key], before[key]) else use[key] + before[key]
    scenario.cpu = use
    scenario.calls += made
    scenario.stints.append(len(made))


def idle_cores(session: Session) -> float:
    """How much of a core this process uses while it has nothing to do."""
    time.sleep(_SETTLE_SECONDS)
    used, started = time.process_time(), time.monotonic()
    time.sleep(_REST_SECONDS)
    return (time.process_time() - used) / (time.monotonic() - started)


def finish(session: Session, with_output: bool) -> dict[str, Any]:
    scenario: _Turns = session.scenario
    scenario.timing.close()
    record = scenario.finish()  # first, so that sampling the output is not in the memory peak
    if scenario.stints:
        record["turns"] = {"calls": scenario.stints}
    return {"record": record, "output": sample_output(scenario) if with_output else None}


def _digest(*arrays: Any) -> str:
    return hashlib.sha256(b"".join(np.ascontiguousarray(array).tobytes() for array in arrays)).hexdigest()[:16]


def sample_output(scenario: Inference) -> dict[str, Any] | None:
    """Enough of one call's main output to tell whether another process computes the same."""
    scenario.reseed()  # for sampling and dropout
    leaves = [leaf for leaf in tree_leaves(scenario.call()) if isinstance(leaf, torch.Tensor | np.ndarray)]
    if not leaves:
        return None
    output = torch.as_tensor(next((leaf for leaf in leaves if leaf.ndim), leaves[0]))  # a loss may come first
    flat, values = output.detach().flatten(), []
    if flat.is_floating_point():
        places = np.random.default_rng(0).integers(len(flat), size=_SAMPLE_VALUES)
        flat = (flat[places.tolist()] if len(flat) > _SAMPLE_VALUES else flat).float()
        values = [value if math.isfinite(value) else None for value in flat.tolist()]
    return {
        "inputs": _digest(*(array for _, array in sorted(scenario.engine.workload.inputs.items()))),
        "shape": list(output.shape),
        "digest": _digest(flat.cpu().numpy()),
        "values": values,
    }

"""Adds the work of a call to a rank's record, from one more call that is neither timed nor compiled."""

import logging
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from statistics import mean
from typing import TYPE_CHECKING, Any

import torch

from steadybench.core import samples
from steadybench.core.errors import PointFailure
from steadybench.core.result import Phase, Rank
from steadybench.engines.pytorch.efficiency import probe
from steadybench.engines.pytorch.efficiency.counter import Tally, WorkCounter
from steadybench.engines.pytorch.sizes import kv
from steadybench.engines.pytorch.sizes.unknown import Unknown, because
from steadybench.hf.models import census

if TYPE_CHECKING:
    from steadybench.engines.pytorch.module import ModuleEngine

_WORTH_A_PROBE = 0.01  # of the operations; the rotary table alone puts a few into float32
_SHARES = {"forward": "mfu", "prefill": "mfu", "decode": "mbu"}
_BEYOND_THE_PROBE = {
    "flops": ("mfu", "as when its kernels beat a plain product or skip masked attention"),
    "bandwidth": ("mbu", "as when part of what a step reads stays in the processor's cache"),
}


def record_work(engine: "ModuleEngine", record: Rank) -> None:
    """Whatever goes wrong here becomes the reason why a metric is unavailable. The point stands."""
    with _withholding(record, "counting the work", "flops", "bandwidth", "mfu", "mbu"):
        reason = _obstacle(record)
        # The count makes a call, and a split model's call needs every rank.
        if not engine.session.ranks.all_agree(reason is None):
            raise Unknown(reason or "another rank cannot count its work")
        _count(engine, record)
    engine.session.ranks.start_together()  # no rank computes while another probes
    if "work" in record:
        with _withholding(record, "the probe of this machine's limits", "mfu", "mbu"):
            _add_limits(engine, record)


def _withhold(record: Rank, reason: str, *metrics: str) -> None:
    for name in metrics:
        record["unavailable"].setdefault(f"efficiency.{name}", reason)


@contextmanager
def _withholding(record: Rank, step: str, *metrics: str) -> Iterator[None]:
    try:
        yield
    except Unknown as reason:
        _withhold(record, str(reason), *metrics)
    except Exception as error:
        if not isinstance(error, PointFailure):
            logging.getLogger(__name__).warning("%s failed", step, exc_info=error)
        _withhold(record, f"{step} failed ({because(error)})", *metrics)


def _obstacle(record: Rank) -> str | None:
    effective = record["effective"]
    if effective.get("attention") not in (None, "eager", "sdpa"):
        return f"the work inside {effective['attention']} cannot be counted"
    if effective.get("deepspeed_kernel_modules") or effective.get("deepspeed_cuda_graph"):
        return "the work inside DeepSpeed's own kernels cannot be counted"
    if effective.get("offloaded_parameters"):
        return "part of the model is offloaded, so a call's time goes into fetching it"
    if record["method"] == "generate" and not record["calls"][0].get("token_times"):
        return "this way of generating does not yield tokens one at a time"
    return None


class _SeenEnough(Exception):
    pass


def _require_products(layer: torch.nn.Module, counter: WorkCounter, hooks: ExitStack) -> None:
    """A quantized layer may call a kernel that PyTorch's dispatcher never sees."""
    before = [0]

    def enter(*_: Any) -> None:
        before[0] = counter.tally.flops.total()

    def leave(_: Any, args: Any, output: Any) -> None:
        if counter.tally.flops.total() == before[0] and getattr(output, "numel", lambda: 1)():
            counter.obstacle = f"{type(layer).__name__} computes in a kernel of its own, which cannot be looked into"

    hooks.enter_context(layer.register_forward_pre_hook(enter))
    hooks.enter_context(layer.register_forward_hook(leave))


def _count(engine: "ModuleEngine", record: Rank) -> None:
    model, new_tokens = engine.model, record["first_call"].get("new_tokens")
    counter = WorkCounter(census.held_tensors(model))
    steps: list[Tally] = []
    caches: list[Any] = [None]

    def at_token(*_: Any, **__: Any) -> bool:
        """A stopping rule that parts prefill from decoding as the clock does. Fewer tokens would shrink a cache."""
        steps.append(counter.tally)
        counter.tally = Tally()
        if len(steps) == 2:
            raise _SeenEnough
        return False

    def keep_cache(_: Any, args: Any, output: Any) -> None:
        if (cache := kv.cache_in(output)) is not None:
            caches[0] = cache

    with ExitStack() as hooks:
        for layer in census.quantized_modules(model):
            if not isinstance(layer, torch.nn.Embedding):
                _require_products(layer, counter, hooks)
        for module in model.modules() if new_tokens else ():
            if hasattr(module, "can_generate"):  # a transformers model, which the user's module need not import
                hooks.enter_context(module.register_forward_hook(keep_cache))
        with torch.compiler.set_stance("force_eager"), suppress(_SeenEnough), counter:
            engine.bind()(**{"stopping_criteria": [at_token]} if new_tokens else {})
    tallies = dict(zip(("prefill", "decode"), steps, strict=False)) if new_tokens else {"forward": counter.tally}
    if counter.obstacle or not tallies or not all(tally.flops for tally in tallies.values()):
        raise Unknown(counter.obstacle or "the call runs no matrix product that PyTorch can see")
    phases = {
        name: Phase(flops=tally.flops.total(), weight_bytes=census.distinct_bytes(tally.read), cache_bytes=0)
        for name, tally in tallies.items()
    }
    first = next(iter(tallies.values())).flops
    dtypes = {
        "tf32" if dtype == "float32" and record["effective"]["tf32"] else dtype: flops / first.total()
        for dtype, flops in first.most_common()
        if flops >= _WORTH_A_PROBE * first.total()
    }
    record["work"] = {"phases": phases, "dtype": next(iter(dtypes)), "dtypes": dtypes}
    if new_tokens:
        with _withholding(record, "reading the cache", "bandwidth", "mbu"):
            if not (step := phases.pop("decode", None)):
                raise Unknown("one new token takes no decoding step")
            step["cache_bytes"] = _mean_cache_bytes(caches[0], new_tokens - 1)
            phases["decode"] = step


def _mean_cache_bytes(cache: Any, steps: int) -> int:
    """What the mean decoding step reads, from the cache as the first one left it."""
    if not (layers := kv.layers(cache)):
        raise Unknown("generate ran without a cache, so each step computes the whole sequence again")
    return sum(
        round(mean(layer.bytes_at(layer.tokens + (0 if layer.cross else step)) for step in range(steps)))
        for layer in layers
    )


def _add_limits(engine: "ModuleEngine", record: Rank) -> None:
    session, work = engine.session, record["work"]
    device, *others = engine.devices()
    if others:
        raise Unknown("the model is spread over several devices, which take turns")
    # Ranks on one CPU share its cores, its caches and its memory.
    sharers = int(os.environ["LOCAL_WORLD_SIZE"]) if session.distributed and device.type == "cpu" else 1
    room = probe.cache_bytes(device)
    for name, phase in work["phases"].items():
        if (phase["weight_bytes"] + phase["cache_bytes"]) * sharers <= room:
            _withhold(record, f"the model fits in the processor's {room / 2**20:.0f} MiB of cache", _SHARES[name])
    if all(f"efficiency.{_SHARES[name]}" in record["unavailable"] for name in work["phases"]):
        return
    machine = probe.Machine(session, device, sharers, record["environment"])
    work["limits"] = machine.limits(work["dtypes"])
    if _beaten(record):  # the probe may have met a slow moment
        work["limits"] = machine.limits(work["dtypes"], again=True)
    for kind in _beaten(record):
        metric, cause = _BEYOND_THE_PROBE[kind]
        _withhold(record, f"this machine's limit is unknown: the model outran two probes, {cause}", metric)


def _beaten(record: Rank) -> list[str]:
    """The limits that some call went beyond."""
    return [kind for kind in _BEYOND_THE_PROBE if any(share > 1 for share in samples.shares([record], kind))]

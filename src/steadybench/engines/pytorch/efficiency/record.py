"""Adds the work of a call to a rank's record."""

import logging
import os
from typing import TYPE_CHECKING

from steadybench.core import samples
from steadybench.core.errors import PointFailure
from steadybench.core.result import Rank, Work
from steadybench.engines.pytorch.efficiency import ceilings, probe
from steadybench.engines.pytorch.efficiency.count import count
from steadybench.engines.pytorch.sizes.unknown import Unknown, because

if TYPE_CHECKING:
    from steadybench.engines.pytorch.module import ModuleEngine

_DEEPSPEED_KERNELS = ("replace_with_kernel_inject", "kernel_inject", "enable_cuda_graph")
_RATES = ("efficiency.flops", "efficiency.bandwidth")
_SHARES = {"forward": "efficiency.mfu", "prefill": "efficiency.mfu", "decode": "efficiency.mbu"}
_BEYOND_THE_PROBE = {
    "flops": ("efficiency.mfu", "as when its kernels beat a plain product or skip masked attention"),
    "bandwidth": ("efficiency.mbu", "as when part of what a step reads stays in the processor's cache"),
}


def record_work(engine: "ModuleEngine", record: Rank) -> None:
    """Whatever goes wrong here becomes the reason why a metric is unavailable. The point stands."""
    reason = _obstacle(engine, record)
    # The count makes a call, and a split model's call needs every rank.
    if not engine.session.ranks.all_agree(reason is None):
        _withhold(record, reason or "another rank cannot count its work", *_RATES, *_SHARES.values())
        return
    try:
        record["work"], reason = count(engine.model, engine.bind(), record["first_call"].get("new_tokens"))
        _name_dtypes(record["work"], record["effective"]["tf32"])
        if reason:
            _withhold(record, reason, "efficiency.bandwidth", "efficiency.mbu")
    except Exception as error:
        _withhold(record, _explained(error, "counting the work"), *_RATES, *_SHARES.values())
    engine.session.ranks.start_together()  # no rank computes while another probes
    try:
        if "work" in record:
            _add_limits(engine, record)
    except Exception as error:
        _withhold(record, _explained(error, "the probe of this machine's limits"), *_SHARES.values())


def _withhold(record: Rank, reason: str, *metrics: str) -> None:
    for name in metrics:
        record["unavailable"].setdefault(name, reason)


def _explained(error: Exception, step: str) -> str:
    if isinstance(error, Unknown):
        return str(error)
    if not isinstance(error, PointFailure):
        logging.getLogger(__name__).warning("%s failed", step, exc_info=error)
    return f"{step} failed ({because(error)})"


def _obstacle(engine: "ModuleEngine", record: Rank) -> str | None:
    spec, effective = engine.config, record["effective"]
    if effective.get("attention") not in (None, "eager", "sdpa"):
        return f"the work inside {effective['attention']} cannot be counted"
    if spec.deepspeed_inference and any(spec.deepspeed_inference_config.get(key) for key in _DEEPSPEED_KERNELS):
        return "the work inside DeepSpeed's own kernels cannot be counted"
    if effective.get("offloaded_parameters"):
        return "part of the model is offloaded, so a call's time goes into fetching it"
    if record["method"] == "generate" and not record["calls"][0].get("token_times"):
        return "this way of generating does not yield tokens one at a time"
    return None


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
    if all(_SHARES[name] in record["unavailable"] for name in work["phases"]):
        return
    machine = ceilings.Machine(session, device, sharers, record["environment"])
    work["limits"] = machine.limits(work["dtypes"])
    if _beaten(record):  # the probe may have met a slow moment
        work["limits"] = machine.limits(work["dtypes"], again=True)
    for kind in _beaten(record):
        metric, cause = _BEYOND_THE_PROBE[kind]
        _withhold(record, f"this machine's limit is unknown: the model outran two probes, {cause}", metric)


def _beaten(record: Rank) -> list[str]:
    """The limits that some call went beyond."""
    return [kind for kind in _BEYOND_THE_PROBE if any(share > 1 for share in samples.shares([record], kind))]


def _name_dtypes(work: Work, tf32: bool) -> None:
    work["dtypes"] = {"tf32" if tf32 and name == "float32" else name: part for name, part in work["dtypes"].items()}
    work["dtype"] = next(iter(work["dtypes"]))

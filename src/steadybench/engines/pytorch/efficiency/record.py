"""Adds the work of a call to a rank's record."""

import logging
from typing import TYPE_CHECKING, Any

from steadybench.config.pytorch import PyTorchConfig
from steadybench.core.errors import PointFailure
from steadybench.core.result import Rank
from steadybench.engines.pytorch.efficiency import ceilings, probe
from steadybench.engines.pytorch.efficiency.count import count
from steadybench.engines.pytorch.sizes.unknown import Unknown, because

if TYPE_CHECKING:
    from steadybench.scenarios.inference import Inference

_DEEPSPEED_KERNELS = ("replace_with_kernel_inject", "kernel_inject", "enable_cuda_graph")
_RATES = ("efficiency.flops", "efficiency.bandwidth")
_SHARES = {"forward": "efficiency.mfu", "prefill": "efficiency.mfu", "decode": "efficiency.mbu"}


def record_work(scenario: "Inference", record: Rank) -> None:
    """Whatever goes wrong here becomes the reason why a metric is unavailable. The point stands."""
    if not record["calls"]:
        return
    reason = _obstacle(scenario, record)
    # The count makes a call, and a split model's call needs every rank.
    if not scenario.ranks.all_agree(reason is None):
        _withhold(record, reason or "another rank cannot count its work", *_RATES, *_SHARES.values())
        return
    try:
        engine: Any = scenario.engine
        record["work"], reason = count(engine.model, scenario.call, record["first_call"].get("new_tokens"))
        if reason:
            _withhold(record, reason, "efficiency.bandwidth", "efficiency.mbu")
    except Exception as error:
        _withhold(record, _explained(error, "counting the work"), *_RATES, *_SHARES.values())
    scenario.ranks.start_together()  # no rank computes while another probes
    try:
        if "work" in record:
            _add_limits(scenario, record)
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


def _obstacle(scenario: "Inference", record: Rank) -> str | None:
    spec, effective = scenario.session.experiment.backend, record["effective"]
    if not isinstance(spec, PyTorchConfig):
        return f"the work is counted from PyTorch's operators, and the backend is {spec.name}"
    if effective["attention"] not in (None, "eager", "sdpa"):
        return f"the work inside {effective['attention']} cannot be counted"
    if spec.deepspeed_inference and any(spec.deepspeed_inference_config.get(key) for key in _DEEPSPEED_KERNELS):
        return "the work inside DeepSpeed's own kernels cannot be counted"
    if effective.get("offloaded_parameters"):
        return "part of the model is offloaded, so a call's time goes into fetching it"
    if record["method"] == "generate" and not record["calls"][0].get("token_times"):
        return "this way of generating does not yield tokens one at a time"
    return None


def _add_limits(scenario: "Inference", record: Rank) -> None:
    session, work = scenario.session, record["work"]
    device, *others = scenario.engine.devices()
    if others:
        raise Unknown("the model is spread over several devices, which take turns")
    room = probe.cache_bytes(device)
    for name, phase in work["phases"].items():
        if (phase["weight_bytes"] + phase["cache_bytes"]) * ceilings.sharers(session, device) <= room:
            reason = f"the model fits in the processor's {room / 2**20:.0f} MiB of cache"
            _withhold(record, reason, _SHARES[name])
    if any(_SHARES[name] not in record["unavailable"] for name in work["phases"]):
        tf32 = work["dtype"] == "float32" and record["effective"]["tf32"]
        work["limits"] = ceilings.limits(session, device, work["dtype"], tf32, record["environment"])

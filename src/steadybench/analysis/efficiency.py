"""The work of a call over its time, and that as a share of the machine's limits.

A rank's `work` holds `phases` (forward, or prefill and decode: each with `flops`, `weight_bytes` and `cache_bytes`),
the `dtype` of most of the arithmetic, and, if they were measured, that rank's part of the machine's `limits`.
"""

from collections.abc import Callable, Iterator
from statistics import median
from typing import Any

from steadybench.analysis.definition import Definition, slowest_calls
from steadybench.core.result import Notice, Rank, Result, Trial


def _phases(rank: Rank) -> dict[str, Any]:
    return dict(rank.get("work", {}).get("phases", {}))


def amount(ranks: list[Rank], phase: str, kind: str) -> float:
    """The operations (`flops`) or the bytes (`bandwidth`) of one pass through a phase, over all ranks."""
    fields = ("flops",) if kind == "flops" else ("weight_bytes", "cache_bytes")
    return float(sum(_phases(rank)[phase][field] for rank in ranks for field in fields))


def limit(ranks: list[Rank], kind: str) -> float | None:
    parts = [rank.get("work", {}).get("limits", {}).get(kind) for rank in ranks]
    return float(sum(parts)) if all(parts) else None


def _seconds(ranks: list[Rank], phase: str) -> list[float]:
    """One sample for each call. Decoding's is the call's mean step."""
    calls = slowest_calls(ranks)
    if phase == "forward":
        return [call["latency"] for call in calls]
    marks = [times for call in calls if (times := call.get("token_times"))]
    if phase == "prefill":
        return [times[0] for times in marks]
    return [(times[-1] - times[0]) / (len(times) - 1) for times in marks if len(times) > 1]


def rates(ranks: list[Rank], phase: str, kind: str) -> list[float]:
    if not all(phase in _phases(rank) for rank in ranks):
        return []
    work = amount(ranks, phase, kind)
    return [work / seconds for seconds in _seconds(ranks, phase) if seconds > 0]


def shares(ranks: list[Rank], phase: str, kind: str) -> list[float]:
    most = limit(ranks, kind)
    withheld = any(("efficiency.mbu" if phase == "decode" else "efficiency.mfu") in r["unavailable"] for r in ranks)
    return [rate / most for rate in rates(ranks, phase, kind)] if most and not withheld else []


def _samples(figures: Callable[[list[Rank], str, str], list[float]], kind: str) -> Callable[[list[Rank]], list[float]]:
    def samples(ranks: list[Rank]) -> list[float]:
        first = "prefill" if ranks[0]["method"] == "generate" else "forward"
        return figures(ranks, first if kind == "flops" else "decode", kind)

    return samples


METRICS: dict[str, Definition] = {
    "efficiency.flops": Definition("Arithmetic rate", "FLOP/s", _samples(rates, "flops"), None, True),
    "efficiency.mfu": Definition("MFU", "share", _samples(shares, "flops"), None, True),
    "efficiency.bandwidth": Definition("Decode bandwidth", "B/s", _samples(rates, "bandwidth"), "generate", True),
    "efficiency.mbu": Definition("MBU", "share", _samples(shares, "bandwidth"), "generate", True),
}


def pressures(result: Result) -> dict[str, dict[str, float]]:
    """For each phase that has a share: how much of its time each limit alone would take."""
    found = {}
    measured = [trial["ranks"] for trial in result.trials if trial["status"] == "ok"]
    for phase in ("forward", "prefill", "decode"):
        samples = {
            name: [share for ranks in measured for share in shares(ranks, phase, kind)]
            for name, kind in (("compute", "flops"), ("memory", "bandwidth"))
        }
        if all(samples.values()):
            found[phase] = {name: median(values) for name, values in samples.items()}
    return found


def bounds(result: Result) -> dict[str, str]:
    """The limit, `compute` or `memory`, that each phase would meet first."""
    return {phase: max(both, key=both.__getitem__) for phase, both in pressures(result).items()}


def notices(trials: list[Trial]) -> Iterator[Notice]:
    """A share above 100% never stands without its meaning."""
    causes = {
        "efficiency.mfu": "the model's kernels skip work that is counted, such as masked attention",
        "efficiency.mbu": "part of what a step reads stayed in the processor's cache",
    }
    for name, cause in causes.items():
        samples = [share for trial in trials for share in METRICS[name].samples(trial["ranks"])]
        if samples and median(samples) > 1:
            yield {
                "code": "above_limit",
                "message": f"{METRICS[name].label} is {median(samples):.0%}: the model beat the probe, so read it as "
                f"being at the limit. Either {cause}, or the probe met a slower moment of the machine. To probe again, "
                "delete the folder limits in steadybench's cache (~/.cache/steadybench, or STEADYBENCH_CACHE).",
            }

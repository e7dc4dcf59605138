"""The samples of a point's trials → the figures of each metric."""

from collections.abc import Sequence
from statistics import median
from typing import cast

from steadybench.core import metrics, stats
from steadybench.core.result import Metric, Rank, Trial, within_limit


def _why_unavailable(name: str, ranks: list[Rank]) -> str | None:
    """For a metric with no samples. None if nobody asked for it."""
    reason = next((rank["unavailable"][name] for rank in ranks if name in rank["unavailable"]), None)
    calls = ranks[0]["calls"]
    if reason or not calls or not name.startswith(("generate.", "decode.throughput")):
        return reason
    if calls[0].get("token_times"):
        return "one new token has no gap after it"
    return "this way of generating does not yield tokens one at a time"


def _summary(unit: str, by_trial: list[Sequence[float]]) -> Metric:
    figures = stats.summarize([sample for samples in by_trial for sample in samples])
    summary = cast(Metric, {"unit": unit, **figures})
    if len(by_trial) > 1:
        # Calls in one process are not independent, so the interval is built over processes.
        medians = summary["trial_values"] = [median(samples) for samples in by_trial]
        low, high = stats.geometric_interval(medians) if min(medians) > 0 else stats.mean_interval(medians)
        summary["interval"] = [max(0, min(low, figures["value"])), max(high, figures["value"])]
    return summary


def compute(trials: list[Trial]) -> dict[str, Metric]:
    found: dict[str, Metric] = {}
    for name, row in metrics.recorded(trials[0]["ranks"]).items():
        by_trial = [row.samples(trial["ranks"]) for trial in trials]
        lacking = [trial["ranks"] for trial, samples in zip(trials, by_trial, strict=True) if not samples]
        # A share is withheld from the fastest trials, and that of the others would be too low.
        if any(by_trial) and not (lacking and row.unit == "share"):
            found[name] = within_limit(_summary(row.unit, list(filter(None, by_trial))))
        elif reason := _why_unavailable(name, lacking[0]):
            found[name] = {"unit": row.unit, "value": None, "unavailable": reason}
    return found

"""The samples of a point's trials → the figures of each metric."""

from collections.abc import Sequence
from statistics import median
from typing import cast

from steadybench.analysis.quality_difference import intervals
from steadybench.core import metrics, stats, tokens
from steadybench.core.result import Metric, Rank, Result, Trial, within_limit
from steadybench.core.samples import scored, shares


def _why_unavailable(name: str, ranks: list[Rank]) -> str | None:
    """For a metric with no samples. None if nobody asked for it."""
    reason = next((rank["unavailable"][name] for rank in ranks if name in rank["unavailable"]), None)
    calls = ranks[0]["calls"]
    return reason or (tokens.why_none(name, calls[0]) if calls else None)


def _summary(unit: str, by_trial: list[Sequence[float]]) -> Metric:
    figures = stats.summarize([sample for samples in by_trial for sample in samples])
    summary = cast(Metric, {"unit": unit, **figures})
    if len(by_trial) > 1:
        # Calls in one process are not independent, so the interval is built over processes.
        medians = summary["trial_values"] = [median(samples) for samples in by_trial]
        low, high = stats.geometric_interval(medians) if min(medians) > 0 else stats.mean_interval(medians)
        low = low if min(medians) < 0 else max(0, low)  # only a loss can be negative
        summary["interval"] = [min(low, figures["value"]), max(high, figures["value"])]
    return summary


def _scores(trials: list[Trial]) -> dict[str, Metric]:
    """A score's `count` is of examples, and its `interval` is over them. Of several trials it is the mean."""
    found = scored(trials)
    if not found:
        return {}
    figures: dict[str, Metric] = {}
    bounds = intervals(found)
    for name in found[0]["scores"]:
        scores = [record["scores"][name] for record in found]
        metric = figures[f"quality.{name}"] = {"unit": "", "value": None, "count": found[0]["examples"]}
        if None in scores:
            metric["unavailable"] = found[scores.index(None)]["unavailable"]
            continue
        value = metric["value"] = scores[0] if len(set(scores)) == 1 else sum(scores) / len(scores)
        if name in bounds:
            metric["interval"] = [min(bounds[name][0], value), max(bounds[name][1], value)]
        if len(scores) > 1:
            metric["trial_values"] = scores
    return figures


def compute(trials: list[list[Rank]]) -> dict[str, Metric]:
    found: dict[str, Metric] = {}
    for name, row in metrics.recorded(trials[0]).items():
        by_trial = list(map(row.samples, trials))
        lacking = [ranks for ranks, samples in zip(trials, by_trial, strict=True) if not samples]
        # A share is withheld from the fastest trials, and that of the others would be too low.
        if any(by_trial) and not (lacking and row.unit == "share"):
            found[name] = within_limit(_summary(row.unit, list(filter(None, by_trial))))
        elif reason := _why_unavailable(name, lacking[0]):
            found[name] = {"unit": row.unit, "value": None, "unavailable": reason}
    return found


def of_point(trials: list[Trial]) -> dict[str, Metric]:
    """Scores keep the order in which they were asked for, since readers take the first for the main one."""
    found, scores = compute([trial["ranks"] for trial in trials]), _scores(trials)
    return {name: metric for name, metric in found.items() if name not in scores} | scores


def pressures(result: Result) -> dict[str, dict[str, float]]:
    """For each phase that has a share: how much of its time each limit alone would take."""
    found = {}
    measured = [trial["ranks"] for trial in result.trials if trial["status"] == "ok"]
    for phase in ("forward", "train", "prefill", "decode"):
        samples = {
            name: [share for ranks in measured for share in shares(ranks, kind, phase)]
            for name, kind in (("compute", "flops"), ("memory", "bandwidth"))
        }
        if all(values and max(values) <= 1 for values in samples.values()):
            found[phase] = {name: median(values) for name, values in samples.items()}
    return found


def bounds(result: Result) -> dict[str, str]:
    """The limit, `compute` or `memory`, that each phase would meet first."""
    return {phase: max(both, key=both.__getitem__) for phase, both in pressures(result).items()}

"""Scores and drift, as metrics."""

from typing import Any

from steadybench.core.result import Metric, Trial


def records(trials: list[Trial]) -> list[dict[str, Any]]:
    """The `quality` map of each trial that has one. All ranks compute the same."""
    return [trial["ranks"][0]["quality"] for trial in trials if trial["ranks"] and "quality" in trial["ranks"][0]]


def compute(trials: list[Trial]) -> dict[str, Metric]:
    """A score's `count` is of examples, and its `interval` is over them. Of several trials it is the mean."""
    found = records(trials)
    if not found:
        return {}
    from steadybench.analysis.quality_difference import intervals

    metrics: dict[str, Metric] = {}
    bounds = intervals(found)
    for name in found[0]["scores"]:
        scores = [record["scores"][name] for record in found]
        metric = metrics[f"quality.{name}"] = {"unit": "", "value": None, "count": found[0]["examples"]}
        if None in scores:
            metric["unavailable"] = found[scores.index(None)]["unavailable"]
            continue
        value = metric["value"] = scores[0] if len(set(scores)) == 1 else sum(scores) / len(scores)
        if name in bounds:
            metric["interval"] = [min(bounds[name][0], value), max(bounds[name][1], value)]
        if len(scores) > 1:
            metric["trial_values"] = scores
    return metrics

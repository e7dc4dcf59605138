"""Scores and drift, as metrics."""

from collections.abc import Sequence
from typing import Any

from steadybench.analysis.definition import Definition
from steadybench.core.result import Metric, Rank, Trial

_SHARES = {
    "accuracy": "Accuracy",
    "top5_accuracy": "Top-5 accuracy",
    "f1": "F1",
    "exact_match": "Exact match",
    "precision": "Precision",
    "recall": "Recall",
    "f1_macro": "Macro F1",
    "f1_weighted": "Weighted F1",
    "agreement": "Top-1 agreement",
}
_CORRELATIONS = {
    "matthews_correlation": "Matthews correlation",
    "pearsonr": "Pearson correlation",
    "spearmanr": "Spearman correlation",
}
_LOSSES = {
    "mse": "Mean squared error",
    "rmse": "Root mean squared error",
    "mae": "Mean absolute error",
    "perplexity": "Perplexity",
    "kl": "KL divergence",
    "output_error": "Relative output error",
}


def _definition(name: str, label: str) -> Definition:
    def samples(ranks: list[Rank]) -> Sequence[float]:
        score = ranks[0].get("quality", {}).get("scores", {}).get(name)
        return [] if score is None else [score]

    return Definition(label, "", samples, higher_is_better=name not in _LOSSES)


METRICS = {f"quality.{name}": _definition(name, label) for name, label in (_SHARES | _CORRELATIONS | _LOSSES).items()}
SHARES = frozenset(f"quality.{name}" for name in _SHARES)  # these read as percentages, and their changes as points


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

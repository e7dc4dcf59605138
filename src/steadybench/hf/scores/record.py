"""The `quality` map of a rank: the scores, and one column of numbers for each thing that an example adds to them.

A score comes from its columns in NumPy alone: intervals need it thousands of times, outside any worker.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from steadybench.measure.session import Session

Array = np.ndarray[Any, Any]
Columns = Mapping[str, Array]
Row = dict[str, float]


def unpacked(quality: Mapping[str, Any]) -> dict[str, Array]:
    return {name: np.array(text.split(), float) for name, text in quality["columns"].items()}


def _share(part: Any, whole: Any) -> Any:
    """0 where there is nothing to take a share of, as in scikit-learn and seqeval."""
    return part / np.maximum(whole, 1)


def _counts(columns: Columns) -> tuple[Array, Array, Array]:
    """For each class: how often it was rightly predicted, predicted, and the label."""
    label, predicted = columns["label"].astype(int), columns["predicted"].astype(int)
    size = max(label.max(), predicted.max(), 1) + 1
    right, said, true = (np.bincount(ids, minlength=size) for ids in (label[label == predicted], predicted, label))
    return right, said, true


def _over_classes(score: str, average: str, columns: Columns) -> float:
    right, said, true = _counts(columns)
    each = _share(*{"precision": (right, said), "recall": (right, true), "f1": (2 * right, said + true)}[score])
    if average == "binary":
        return float(each[1])
    return float(np.average(each, weights=true if average == "weighted" else said + true > 0))


def _matthews(columns: Columns) -> float:
    right, said, true = (counts.astype(float) for counts in _counts(columns))
    total = true.sum()
    spread = (total**2 - said @ said) * (total**2 - true @ true)
    return float((right.sum() * total - said @ true) / np.sqrt(spread)) if spread else 0.0


def _ranks(values: Array) -> Array:
    _, place, ties = np.unique(values, return_inverse=True, return_counts=True)
    ranks: Array = (ties.cumsum() - (ties - 1) / 2)[place]
    return ranks


def _correlation(a: Array, b: Array) -> float:
    return float(np.corrcoef(a, b)[0, 1]) if np.ptp(a) and np.ptp(b) else np.nan


def _ratio(part: str, *wholes: str) -> Callable[[Columns], float]:
    """With two wholes, of their mean."""
    return lambda c: float(_share(c[part].sum() * len(wholes), sum(c[name].sum() for name in wholes)))


def _classes(average: str) -> dict[str, Callable[[Columns], float]]:
    return {
        "accuracy": lambda c: float(np.mean(c["label"] == c["predicted"])),
        "top5_accuracy": lambda c: float(np.mean(c["place"] < 5)),
        **{score: partial(_over_classes, score, average) for score in ("f1", "precision", "recall")},
        "f1_macro": partial(_over_classes, "f1", "macro"),
        "f1_weighted": partial(_over_classes, "f1", "weighted"),
        "matthews_correlation": _matthews,
    }


# By the record's kind, then by the score's name.
FORMULAS: dict[str, dict[str, Callable[[Columns], float]]] = {
    "two_classes": _classes("binary"),
    "classes": _classes("macro"),
    "values": {
        "mse": lambda c: float(np.mean((c["label"] - c["predicted"]) ** 2)),
        "rmse": lambda c: float(np.mean((c["label"] - c["predicted"]) ** 2) ** 0.5),
        "mae": lambda c: float(np.mean(np.abs(c["label"] - c["predicted"]))),
        "pearsonr": lambda c: _correlation(c["label"], c["predicted"]),
        "spearmanr": lambda c: _correlation(_ranks(c["label"]), _ranks(c["predicted"])),
    },
    "entities": {
        "f1": _ratio("right", "predicted", "labelled"),
        "precision": _ratio("right", "predicted"),
        "recall": _ratio("right", "labelled"),
        "accuracy": _ratio("right_words", "words"),
    },
    "answers": {"f1": lambda c: float(c["f1"].mean()), "exact_match": lambda c: float(c["exact"].mean())},
    "tokens": {"perplexity": lambda c: float(np.exp(_ratio("loss", "tokens")(c)))},
    "drift": {
        "agreement": _ratio("agreeing", "predictions"),
        "kl": _ratio("kl", "predictions"),
        "output_error": lambda c: float(np.sqrt(c["error"].sum() / c["size"].sum())),
        "cosine": lambda c: float(c["cosine"].mean()),
    },
}


def unavailable(names: Sequence[str], examples: int, reason: str) -> dict[str, Any]:
    return {"examples": examples, "scores": dict.fromkeys(names), "unavailable": reason, "columns": {}}


def of(session: Session, kind: str, names: Sequence[str], rows: Sequence[Row], broken: int) -> dict[str, Any]:
    """`broken` examples gave NaN or infinity, and have no row. A score of the others would flatter the model."""
    if broken:
        total = len(rows) + broken
        reason = f"the model's output held NaN or infinity for {broken} of {total} examples"
        session.warn("not_finite", f"There is no score, because {reason}. Try bfloat16 or float32.")
        return unavailable(names, total, reason)
    columns = {name: np.array([row[name] for row in rows], float) for name in rows[0]}
    with np.errstate(all="ignore"):
        scores = {name: FORMULAS[kind][name](columns) for name in names}
    quality: dict[str, Any] = {
        "examples": len(rows),
        "scores": {name: score if math.isfinite(score) else None for name, score in scores.items()},
        # As a JSON list, each number would take a line of result.json.
        "columns": {name: " ".join(f"{value:.9g}" for value in column) for name, column in columns.items()},
    }
    if None in quality["scores"].values():
        quality["unavailable"] = "the labels or the predictions do not vary" if kind == "values" else "it is not finite"
    return quality

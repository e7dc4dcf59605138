"""The `quality` map of a rank: the scores, and one column of numbers for each thing that an example adds to them."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from steadybench.hf.scores.formulas import FORMULAS, Array
from steadybench.measure.session import Session

Row = dict[str, float]


def columns_of(rows: Sequence[Row]) -> dict[str, Array]:
    return {name: np.array([row[name] for row in rows], float) for name in rows[0]}


def unavailable(names: Sequence[str], examples: int, reason: str) -> dict[str, Any]:
    return {"examples": examples, "scores": dict.fromkeys(names), "unavailable": reason, "columns": {}}


def of(session: Session, kind: str, names: Sequence[str], rows: Sequence[Row], broken: int) -> dict[str, Any]:
    """`broken` examples gave NaN or infinity, and have no row. A score of the others would flatter the model."""
    if broken:
        total = len(rows) + broken
        reason = f"the model's output held NaN or infinity for {broken} of {total} examples"
        session.warn("not_finite", f"There is no score, because {reason}. Try bfloat16 or float32.")
        return unavailable(names, total, reason)
    columns = columns_of(rows)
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

"""Intervals for scores and for their differences, by resampling the stored examples."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from steadybench.core.metrics import SHARES
from steadybench.core.result import Result
from steadybench.core.samples import scored

_RESAMPLES = 1000
_IN_EACH_TAIL = 25  # resamples beyond each end of an interval, at the least
_MOST_RESAMPLES = 20_000

Record = dict[str, Any]


class Difference(NamedTuple):
    change: float
    low: float
    high: float


def _scorer(found: Sequence[Record], name: str) -> Callable[[Any], float]:
    """The score on a choice of examples, as the mean over the trials that differ."""
    from steadybench.hf.scores.record import FORMULAS, unpacked

    formula = FORMULAS[found[0]["kind"]][name]
    same = all(record["columns"] == found[0]["columns"] for record in found)
    trials = [unpacked(record) for record in (found[:1] if same else found)]
    return lambda rows: sum(formula({key: c[rows] for key, c in columns.items()}) for columns in trials) / len(trials)


def _bootstrap(statistic: Callable[[Any], float], examples: int, confidence: float) -> tuple[float, float] | None:
    import numpy as np

    tail = (1 - confidence) / 2
    count = min(_MOST_RESAMPLES, max(_RESAMPLES, round(_IN_EACH_TAIL / tail)))
    random = np.random.default_rng(0)
    with np.errstate(all="ignore"):
        values = [statistic(random.integers(examples, size=examples)) for _ in range(count)]
    finite = list(filter(math.isfinite, values))  # a correlation has no value on a resample that does not vary
    if examples < 2 or not finite:
        return None
    low, high = np.quantile(finite, [tail, 1 - tail])
    return float(low), float(high)


def intervals(found: Sequence[Record]) -> dict[str, tuple[float, float]]:
    """95% for each score. One that is the same on every resample, such as a perfect one, has none."""
    names = [name for name in found[0]["scores"] if all(record["scores"][name] is not None for record in found)]
    if len({record["digest"] for record in found}) > 1:
        return {}
    each = {name: _bootstrap(_scorer(found, name), found[0]["examples"], 0.95) for name in names}
    return {name: bounds for name, bounds in each.items() if bounds and bounds[0] < bounds[1]}


def paired(baseline: Result, candidate: Result, name: str, confidence: float = 0.95) -> Difference:
    """Candidate − baseline for the metric `name`, with both sides resampled on the same examples.

    Raises ValueError with the reason when the two cannot be paired.
    """
    score, metric = name.removeprefix("quality."), f"quality.{name.removeprefix('quality.')}"
    values = []
    for side, result in (("baseline", baseline), ("candidate", candidate)):
        value = result.value(metric)
        if value is None:
            reason = result.metrics.get(metric, {}).get("unavailable")
            raise ValueError(f"The {side} has no {metric}{f', because {reason}' if reason else ''}.")
        if not any(record.get("columns") for record in scored(result.trials)):
            raise ValueError(f"The {side}'s result does not hold its examples' scores. Measure it again.")
        values.append(value)
    before, after = scored(baseline.trials), scored(candidate.trials)
    if len({(record["digest"], record["examples"]) for record in before + after}) > 1:
        sides = " and ".join(f"{found[0]['examples']:,} of {found[0]['data']}" for found in (before, after))
        raise ValueError(
            f"The two sides did not score the same examples ({sides}): their rows, labels or tokens differ. "
            "Score both on the same data."
        )
    old, new = _scorer(before, score), _scorer(after, score)
    bounds = _bootstrap(lambda rows: new(rows) - old(rows), before[0]["examples"], confidence)
    if bounds is None:
        raise ValueError(f"There are too few examples for an interval of {metric}. Score more rows.")
    change = values[1] - values[0]
    return Difference(change, min(bounds[0], change), max(bounds[1], change))


def chances(result: Result, name: str) -> float | None:
    """How many answers a score counts as right or wrong. None for a score that measures each example instead."""
    from steadybench.hf.scores.record import unpacked

    if name not in (*SHARES, "quality.matthews_correlation"):
        return None
    record = scored(result.trials)[0]
    columns = unpacked(record)
    if record["kind"] == "drift":
        return float(columns["predictions"].sum())
    if record["kind"] == "two_classes" and name in ("quality.f1", "quality.precision", "quality.recall"):
        return float(columns["label"].sum())  # these rest on the positive examples, which may be few of many
    return float(record["examples"]) / (1 if name in SHARES else 2)  # a correlation spans twice as much

"""Pairs → comparisons, for one point of a gate."""

import math
from collections.abc import Iterator
from statistics import fmean, median, stdev

from steadybench.analysis.verdicts import rule
from steadybench.analysis.verdicts.criteria import Criteria, why_unlike, why_unmeasured
from steadybench.analysis.verdicts.pairs import Pair, metrics_of, totals, turn_values
from steadybench.analysis.verdicts.verdict import BASELINE, CANDIDATE, SIDES, Comparison, Scale
from steadybench.core.metrics import definition

_EXACT = "memory.weights"  # counted and not measured, so one pair settles it
_PAIRS_AFTER_REGRESSION = 8  # the verdict is known by then, and the other metrics only add detail


class _Series:
    """One metric, pair by pair."""

    def __init__(self, name: str, threshold: float) -> None:
        self.name, self.threshold = name, threshold
        self.unmeasured: str | None = None
        self.values: dict[str, list[float]] = {side: [] for side in SIDES}
        self.harms: list[float] = []
        self._totals: list[tuple[float, float, float]] = []  # the baseline's, the harm, and its standard error

    def add(self, pair: Pair) -> None:
        fastest = {side: turn_values(self.name, pair, side) for side in SIDES}
        for side in SIDES:
            self.values[side].append(median(fastest[side]))
        of = Scale(self.name, self.threshold, 0).of
        self.harms.append(median(of(new) - of(old) for old, new in zip(*fastest.values(), strict=True)))
        if definition(self.name).method:
            (old, old_turns), (new, new_turns) = (totals(self.name, pair, side) for side in SIDES)
            gaps = [after / new - before / old for before, after in zip(old_turns, new_turns, strict=True)]
            self._totals.append((old, of(new) - of(old), stdev(gaps) / math.sqrt(len(gaps))))

    def readings(self) -> list[tuple[rule.Test, Scale, list[float]]]:
        """Each way in which the metric is read, with each pair's harm."""
        scale = Scale(self.name, self.threshold, fmean(self.values[BASELINE]))
        if not self._totals:
            return [(rule.SOLE, scale, self.harms)]
        baselines, harms, errors = zip(*self._totals, strict=True)
        total = Scale(self.name, self.threshold, fmean(baselines)), rule.recurring(self.harms, harms, errors)
        return [(rule.TYPICAL, scale, self.harms), (rule.TOTAL, *total)]


class Evidence:
    """`points` is the number of points in the whole gate, which share its rate of false alarms."""

    def __init__(self, point: str, criteria: Criteria, points: int = 1) -> None:
        self._point, self._criteria, self._points = point, criteria, points
        self._series: list[_Series] = []
        self.pairs = 0

    def add(self, pair: Pair) -> None:
        metrics = {side: metrics_of(pair["sides"][side]) for side in SIDES}
        if not self.pairs:
            methods = [pair["sides"][side]["ranks"][0]["method"] for side in SIDES]
            names = self._criteria.chosen(metrics.values(), methods)
            self._series = [_Series(name, self._criteria.threshold_of(name)) for name in names]
        self.pairs += 1
        starts = [pair["sides"][side]["start_method"] for side in SIDES]
        for series in self._series:
            series.unmeasured = (
                series.unmeasured or why_unmeasured(series.name, metrics) or why_unlike(series.name, starts)
            )
            if not series.unmeasured:
                series.add(pair)

    @property
    def _shares(self) -> int:
        return self._points * max(1, sum(series.name != _EXACT for series in self._series))

    def _judge(self, series: _Series) -> Comparison:
        unit = definition(series.name).unit
        found = Comparison(point=self._point, metric=series.name, threshold=series.threshold, unit=unit)
        if series.unmeasured:
            found.reason = series.unmeasured
            return found
        readings = []
        for test, scale, harms in series.readings():
            estimate = rule.sequential(harms, self._shares / test.alarms)
            if series.name == _EXACT:
                estimate = rule.extremes(*series.values.values())
            readings.append(scale.read(estimate, test, fmean(series.values[CANDIDATE]) if scale.is_memory else None))
            found.count, found.allowed = len(harms), scale.allowed
        found.conclude(*readings)
        return found

    def _pairs_needed(self, series: _Series) -> int | None:
        needs = [
            rule.pairs_needed(harms, scale.limit, self._shares / test.alarms, test.margin)
            for test, scale, harms in series.readings()
        ]
        return None if None in needs else max(filter(None, needs))

    def is_enough(self) -> bool:
        verdicts = {self._judge(series).verdict for series in self._series if not series.unmeasured}
        return "inconclusive" not in verdicts or ("regression" in verdicts and self.pairs >= _PAIRS_AFTER_REGRESSION)

    def comparisons(self, pair_seconds: float) -> Iterator[Comparison]:
        advice = "The gate stopped at another metric's regression." if self.is_enough() else "Raise --budget."
        for series in self._series:
            found = self._judge(series)
            if found.verdict == "inconclusive" and not series.unmeasured:
                needed = self._pairs_needed(series)
                if needed is None:
                    found.reason = (
                        "At this much noise the change cannot be told from the threshold even in thousands of pairs. "
                        "Raise the threshold, or use a quieter machine."
                    )
                else:
                    more = needed - self.pairs
                    found.more_seconds = math.ceil(more * pair_seconds)
                    found.reason = (
                        f"It would need {'about' if self.pairs > 1 else 'at least'} {found.more_seconds:,} s more "
                        f"({needed} pairs, and it has {self.pairs}). {advice}"
                    )
            yield found

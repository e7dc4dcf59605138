"""Pairs → comparisons, for one point of a gate."""

import math
from collections.abc import Iterator
from statistics import fmean, median

from steadybench.analysis.verdicts import rule
from steadybench.analysis.verdicts.criteria import Criteria, why_unlike, why_unmeasured
from steadybench.analysis.verdicts.pairs import Pair, metrics_of, turn_values
from steadybench.analysis.verdicts.verdict import BASELINE, CANDIDATE, SIDES, Comparison, Scale
from steadybench.core import stats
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
        self.harms_of_means: list[float] = []

    @property
    def scale(self) -> Scale:
        return Scale(self.name, self.threshold, fmean(self.values[BASELINE]))

    def add(self, pair: Pair, means: dict[str, float]) -> None:
        turns = {side: turn_values(self.name, pair, side) for side in SIDES}
        for side in SIDES:
            self.values[side].append(median(turns[side]))
        of = self.scale.of
        self.harms.append(median(of(new) - of(old) for old, new in zip(*turns.values(), strict=True)))
        self.harms_of_means.append(of(means[CANDIDATE]) - of(means[BASELINE]))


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
                series.add(pair, {side: metrics[side][series.name]["mean"] for side in SIDES})

    @property
    def _shares(self) -> int:
        return self._points * max(1, sum(series.name != _EXACT for series in self._series))

    def _judge(self, series: _Series) -> Comparison:
        unit = definition(series.name).unit
        found = Comparison(point=self._point, metric=series.name, threshold=series.threshold, unit=unit)
        if series.unmeasured:
            found.reason = series.unmeasured
            return found
        found.count = len(series.harms)
        found.baseline, found.candidate = (fmean(series.values[side]) for side in SIDES)
        exact = series.name == _EXACT
        estimate = rule.extremes(*series.values.values()) if exact else rule.sequential(series.harms, self._shares)
        series.scale.conclude(found, estimate)
        return found

    def is_enough(self) -> bool:
        verdicts = {self._judge(series).verdict for series in self._series if not series.unmeasured}
        return "inconclusive" not in verdicts or ("regression" in verdicts and self.pairs >= _PAIRS_AFTER_REGRESSION)

    def comparisons(self, pair_seconds: float) -> Iterator[Comparison]:
        advice = "The gate stopped at another metric's regression." if self.is_enough() else "Raise --budget."
        for series in self._series:
            found = self._judge(series)
            if found.verdict == "inconclusive" and not series.unmeasured:
                needed = rule.pairs_needed(series.harms, series.scale.limit, self._shares)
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

    def hidden_slowdowns(self) -> Iterator[str]:
        """The fastest call of a burst misses a slowdown that hits only some calls or tokens. The mean does not."""
        for series in self._series:
            if series.unmeasured or not definition(series.name).method or len(series.harms) < 2:
                continue
            gaps = [mean - fastest for mean, fastest in zip(series.harms_of_means, series.harms, strict=True)]
            scale, by_mean, by_fastest = series.scale, fmean(series.harms_of_means), fmean(series.harms)
            if by_fastest <= scale.limit < by_mean and stats.mean_interval(gaps)[0] > 0:
                yield (
                    f"{series.name} changed by {scale.change(by_mean):+.1%} in the mean, but by "
                    f"{scale.change(by_fastest):+.1%} in the fastest calls, on which the verdict rests. Some of the "
                    "candidate's calls are slow: look at the upper percentiles of an ordinary run."
                )

"""The statistics of a tune. A *gap* is how far one point is behind another, as a log-ratio: above zero is worse.

Two points are only ever compared within a heat that held both, so the machine's drift cancels.
"""

import math
from collections.abc import Iterable, Sequence
from statistics import fmean, median, stdev
from typing import NamedTuple

from steadybench.analysis.verdicts import pairs, rule
from steadybench.analysis.verdicts.verdict import PAGE
from steadybench.core import stats
from steadybench.core.metrics import definition

CONFIDENCE = 0.95  # of a confirmed gap, however often it is looked at
_SURE = 2.5  # standard errors, for leaving a race. A slip costs little there: the point was close
# What two fresh processes are taken to differ by until heats tell better, and how many heats that counts for.
_PROCESS_SD, _PRIOR_HEATS = 0.05, 2
_FEW_TURNS_SD = 0.15


class Gap(NamedTuple):
    value: float
    low: float = -math.inf
    high: float = math.inf
    heats: int = 0

    @classmethod
    def around(cls, value: float, error: float, heats: int = 0) -> "Gap":
        return cls(value, value - _SURE * error, value + _SURE * error, heats)


class _Reading(NamedTuple):
    """A gap in one heat."""

    typical: float
    error: float  # of that, from the spread of the turns
    total: float
    total_error: float


def harm(metric: str, value: float) -> float:
    row = definition(metric)
    return math.log(max(value, PAGE if row.unit == "B" else 1e-12)) * (-1 if row.higher_is_better else 1)


class Standings:
    """The heats of one stage. `limit` is the threshold, as a gap."""

    def __init__(self, metric: str, limit: float, heats: Iterable[pairs.Pair] = ()) -> None:
        self._metric, self._limit = metric, limit
        self._heats: list[dict[str, tuple[list[float], list[float]]]] = []  # each point's typical and overall figures
        for heat in heats:
            self.add(heat)

    def add(self, heat: pairs.Pair) -> None:
        row = definition(self._metric)
        name, timed = row.name, row.is_of_calls
        self._heats.append(
            {
                side: (pairs.turn_values(name, heat, side), pairs.totals(name, heat, side)[1] if timed else [])
                for side, record in heat["sides"].items()
                if row.samples(record["ranks"])  # one worker's share of a limit may be unknown
            }
        )

    def heats(self, point: str, other: str | None = None) -> int:
        return sum(point in heat and (other or point) in heat for heat in self._heats)

    def _readings(self, point: str, leader: str) -> list[_Reading]:
        found, name = [], self._metric
        for heat in (heat for heat in self._heats if point in heat and leader in heat):
            # One that left early has fewer turns.
            gaps, wholes = (list(zip(*both, strict=False)) for both in zip(heat[point], heat[leader], strict=True))
            typical = [harm(name, own) - harm(name, other) for own, other in gaps]
            error = 1.25 * stats.robust_sd(typical) / math.sqrt(len(typical))
            if len(typical) < 4 and wholes:
                error = max(error, _FEW_TURNS_SD / len(typical))
            total, total_error = median(typical), error
            if len(wholes) > 1:
                own, other = (pairs.overall(name, side) for side in zip(*wholes, strict=True))
                total = harm(name, own) - harm(name, other)
                total_error = stdev(a / own - b / other for a, b in wholes) / math.sqrt(len(wholes))
            found.append(_Reading(median(typical), error, total, total_error))
        return found

    def _series(self, readings: Sequence[_Reading]) -> list[float]:
        """The gap in each heat. It is that of the typical call, unless one of the two stalls, and then of all time."""
        typical, _, total, errors = map(list, zip(*readings, strict=True))
        added = median(whole - usual for usual, whole in zip(typical, total, strict=True))
        # The machine's stalls fall on either, so in a few heats they would pass for a point's own.
        stalls = abs(added) > max(self._limit, median(errors) / math.sqrt(len(errors)))
        return rule.recurring(typical, total, errors) if stalls else typical

    def leader(self, points: Sequence[str]) -> str:
        """The first keeps the lead unless another is ahead of it."""
        leader, led = points[0], set()
        while leader not in led:
            led.add(leader)
            gaps = {p: fmean(self._series(found)) for p in points if (found := self._readings(p, leader))}
            leader = min(gaps, key=gaps.__getitem__) if gaps and min(gaps.values()) < 0 else leader
        return leader

    def behind(self, leader: str) -> dict[str, Gap]:
        """For a race: each point that has met the leader. They pool what their heats say of the noise."""
        met = {point for heat in self._heats if leader in heat for point in heat} - {leader}
        readings = {point: self._readings(point, leader) for point in met}
        typical = [[each.typical for each in found] for found in readings.values()]
        squares = sum(stdev(gaps) ** 2 * (len(gaps) - 1) for gaps in typical if len(gaps) > 1)
        variance = (_PRIOR_HEATS * _PROCESS_SD**2 + squares) / (_PRIOR_HEATS + sum(len(gaps) - 1 for gaps in typical))
        gaps = {}
        for point, found in readings.items():
            series, usual = self._series(found), fmean(each.typical for each in found)
            errors = [e.error if series[0] == found[0].typical else e.total_error for e in found]
            error = math.sqrt(max(variance, fmean(each**2 for each in errors)) / len(found))
            gap = Gap.around(fmean(series), error, len(found))
            if len(found) == 1:  # too few to tell whose the stalls were
                gap = gap._replace(low=min(gap.low, usual - _SURE * error))
            gaps[point] = gap
        return gaps

    def confirmed(self, point: str, leader: str) -> Gap | None:
        """For an answer: Student's interval over the heats, with nothing assumed or pooled."""
        if not (readings := self._readings(point, leader)):
            return None
        series, heats = self._series(readings), len(readings)
        if heats < rule.FEWEST_PAIRS:
            return Gap(fmean(series), heats=heats)
        return Gap(fmean(series), *stats.mean_interval(series, 1 - (1 - CONFIDENCE) * rule.look_share(heats)), heats)


def verdict(rivals: Iterable[Gap], limit: float) -> str:
    """From the gaps of the leader's rivals: `winner`, `tie` or `undecided`."""
    gaps = list(rivals)
    if all(gap.low > 0 and gap.value > limit for gap in gaps):
        return "winner"
    close = any(gap.value <= limit and (gap.low > 0 or gap.high < limit) for gap in gaps)
    return "tie" if close and all(gap.low > -limit for gap in gaps) else "undecided"

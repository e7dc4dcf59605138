"""The statistics of a verdict. Pure functions of *harm*: a change with its sign turned so that above zero is worse.

An interval's two ends guard against different mistakes, so each has its own error rate. Any one comparison can
raise a false alarm, so they share that rate. A gate passes only if all of them do, so the other needs no sharing.
"""

import math
from collections.abc import Sequence
from statistics import fmean, median, stdev
from typing import NamedTuple

from steadybench.core import stats

FALSE_ALARM = 0.01  # of a whole command, when nothing has changed
FALSE_PASS = 0.04  # when a change is exactly as bad as the threshold; far less beyond it
FEWEST_PAIRS = 3
_MOST_PAIRS = 2000  # an estimate of the pairs needed gives up here


class Test(NamedTuple):
    """What one reading of a metric is held to."""

    alarms: float = 1  # its part of the metric's rate of false alarms
    margin: float = 1  # a pass rules out this many times the threshold


# A time is read twice. The total also holds the machine's stalls, and so scatters about three times as much.
SOLE, TYPICAL, TOTAL = Test(), Test(alarms=0.8), Test(alarms=0.2, margin=3.5)


class Estimate(NamedTuple):
    harm: float
    low: float = -math.inf
    high: float = math.inf

    def verdict(self, limit: float, margin: float = 1) -> str:
        if self.low > 0 and self.harm > limit:
            return "regression"
        if self.high < 0 and self.harm < -limit:
            return "improvement"
        return "pass" if self.harm < limit and self.high < margin * limit else "inconclusive"

    def at(self, harm: float) -> "Estimate":
        """For another figure of the same change, which the interval must hold too."""
        return Estimate(harm, min(self.low, harm), max(self.high, harm))


def look_share(pairs: int) -> float:
    """The part of each error rate that is spent on the look after this many pairs. All the parts add up to 1."""
    return 0.1 if pairs == FEWEST_PAIRS else 3.6 / (pairs * (pairs + 1))


def _at_look(mean: float, sd: float, pairs: int, comparisons: float) -> Estimate:
    def reach(rate: float) -> float:
        return stats.t_critical(1 - 2 * rate * look_share(pairs), pairs - 1) * sd / math.sqrt(pairs)

    return Estimate(mean, mean - reach(FALSE_ALARM / comparisons), mean + reach(FALSE_PASS))


def sequential(harms: Sequence[float], comparisons: float = 1) -> Estimate:
    """From one figure a pair. The interval holds however often it is looked at, and whenever the gate stops."""
    mean = fmean(harms)
    if len(harms) < FEWEST_PAIRS:
        return Estimate(mean)
    sd = math.sqrt(sum((harm - mean) ** 2 for harm in harms) / (len(harms) - 1))
    return _at_look(mean, sd, len(harms), comparisons)


def recurring(typical: Sequence[float], total: Sequence[float], errors: Sequence[float]) -> list[float]:
    """Each pair's harm in total time, without the stalls that only a few pairs met.

    The candidate's own stalls recur in every pair. The machine's are rare and long, and one of them would widen the
    interval for dozens of pairs. So what a total adds to the typical harm is held within two standard errors of what
    it adds in the median pair. `errors` are those of the totals, from the spread of each pair's turns.
    """
    added = [whole - usual for usual, whole in zip(typical, total, strict=True)]
    centre, reach = median(added), 2 * max(median(errors), stats.robust_sd(added))
    return [
        usual + min(max(extra, centre - reach), centre + reach) for usual, extra in zip(typical, added, strict=True)
    ]


def pairs_needed(harms: Sequence[float], limit: float, comparisons: float = 1, margin: float = 1) -> int | None:
    """How many pairs in all would give a verdict if the mean and spread stayed. None if it is out of reach."""
    if len(harms) < 2:
        return FEWEST_PAIRS
    mean, sd, pairs = fmean(harms), stdev(harms), len(harms) + 1
    while pairs <= _MOST_PAIRS:
        if _at_look(mean, sd, pairs, comparisons).verdict(limit, margin) != "inconclusive":
            return pairs
        pairs += 1 + pairs // 10
    return None


def unpaired(baseline: Sequence[float], candidate: Sequence[float], comparisons: float = 1) -> Estimate:
    """Welch's interval, for one look at two or more trials of each side."""
    low = stats.difference_interval(baseline, candidate, 1 - 2 * FALSE_ALARM / comparisons)[0]
    high = stats.difference_interval(baseline, candidate, 1 - 2 * FALSE_PASS)[1]
    return Estimate(fmean(candidate) - fmean(baseline), low, high)


def extremes(baseline: Sequence[float], candidate: Sequence[float]) -> Estimate:
    """For a figure that repeats almost exactly: the interval spans every difference that was seen."""
    return Estimate(fmean(candidate) - fmean(baseline), min(candidate) - max(baseline), max(candidate) - min(baseline))

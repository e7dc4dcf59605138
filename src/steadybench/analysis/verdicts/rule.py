"""The statistics of a verdict. Pure functions of *harm*: a change with its sign turned so that above zero is worse.

An interval's two ends guard against different mistakes, so each has its own error rate. Any one comparison can
raise a false alarm, so they share that rate. A gate passes only if all of them do, so the other needs no sharing.
"""

import math
from collections.abc import Sequence
from statistics import fmean, stdev
from typing import NamedTuple

from steadybench.core import stats

FALSE_ALARM = 0.01  # of a whole command, when nothing has changed
FALSE_PASS = 0.04  # when a change is exactly as bad as the threshold; far less beyond it
FEWEST_PAIRS = 3
_MOST_PAIRS = 2000  # an estimate of the pairs needed gives up here


class Estimate(NamedTuple):
    harm: float
    low: float = -math.inf
    high: float = math.inf

    def verdict(self, limit: float) -> str:
        if self.low > 0 and self.harm > limit:
            return "regression"
        if self.high < 0 and self.harm < -limit:
            return "improvement"
        return "pass" if self.high < limit else "inconclusive"


def look_share(pairs: int) -> float:
    """The part of each error rate that is spent on the look after this many pairs. All the parts add up to 1."""
    return 0.1 if pairs == FEWEST_PAIRS else 3.6 / (pairs * (pairs + 1))


def _at_look(mean: float, sd: float, pairs: int, comparisons: int) -> Estimate:
    def reach(rate: float) -> float:
        return stats.t_critical(1 - 2 * rate * look_share(pairs), pairs - 1) * sd / math.sqrt(pairs)

    return Estimate(mean, mean - reach(FALSE_ALARM / comparisons), mean + reach(FALSE_PASS))


def sequential(harms: Sequence[float], comparisons: int = 1) -> Estimate:
    """From one figure a pair. The interval holds however often it is looked at, and whenever the gate stops."""
    mean = fmean(harms)
    if len(harms) < FEWEST_PAIRS:
        return Estimate(mean)
    sd = math.sqrt(sum((harm - mean) ** 2 for harm in harms) / (len(harms) - 1))
    return _at_look(mean, sd, len(harms), comparisons)


def pairs_needed(harms: Sequence[float], limit: float, comparisons: int = 1) -> int | None:
    """How many pairs in all would give a verdict if the mean and spread stayed. None if it is out of reach."""
    if len(harms) < 2:
        return FEWEST_PAIRS
    mean, sd, pairs = fmean(harms), stdev(harms), len(harms) + 1
    while pairs <= _MOST_PAIRS:
        if _at_look(mean, sd, pairs, comparisons).verdict(limit) != "inconclusive":
            return pairs
        pairs += 1 + pairs // 10
    return None


def unpaired(baseline: Sequence[float], candidate: Sequence[float], comparisons: int = 1) -> Estimate:
    """Welch's interval, for one look at two or more trials of each side."""
    low = stats.difference_interval(baseline, candidate, 1 - 2 * FALSE_ALARM / comparisons)[0]
    high = stats.difference_interval(baseline, candidate, 1 - 2 * FALSE_PASS)[1]
    return Estimate(fmean(candidate) - fmean(baseline), low, high)


def extremes(baseline: Sequence[float], candidate: Sequence[float]) -> Estimate:
    """For a figure that repeats almost exactly: the interval spans every difference that was seen."""
    return Estimate(fmean(candidate) - fmean(baseline), min(candidate) - max(baseline), max(candidate) - min(baseline))

"""Seeded simulations of the sequential rule."""

import math
from collections import Counter
from functools import cache

import numpy as np
import pytest
import scipy.stats

from steadybench.analysis.verdicts import rule

LIMIT = math.log(1.05)
LOOKS = 60  # the pairs that the budget allows


def normal(random, shape):
    return random.normal(size=shape)


def heavy_tailed(random, shape):
    return random.standard_t(2, size=shape)


def drifting(random, shape):
    """Pairs of 20 turns on a machine whose speed and noise both wander, with bursts of load on single turns."""
    steps = (shape[0], shape[1] * 40)
    speed = np.cumsum(random.normal(0, 1, steps), axis=1)
    scatter = np.exp(np.clip(np.cumsum(random.normal(0, 0.03, steps), axis=1), -1, 1))
    times = speed + scatter * random.normal(0, 2, steps) + (random.random(steps) < 0.1) * random.exponential(20, steps)
    turns = times.reshape(*shape, 20, 2)
    order = random.permuted(np.broadcast_to(np.tile([1, -1], 10), (*shape, 20)), axis=2)
    return np.median(order * (turns[..., 1] - turns[..., 0]), axis=2) + random.normal(0, 0.5, shape)


@cache
def draws(noise):
    return noise(np.random.default_rng(1), (2000, LOOKS))


def gate(harms, comparisons=1):
    for pairs in range(1, len(harms) + 1):
        estimate = rule.sequential(harms[:pairs], comparisons)
        if estimate.verdict(LIMIT) != "inconclusive":
            break
    return estimate, pairs


def gates(noise, sd, change=0.0, comparisons=1, count=2000):
    return [gate(harms, comparisons) for harms in (change + sd * draws(noise)[:count]).tolist()]


def verdicts(found):
    return Counter(estimate.verdict(LIMIT) for estimate, _ in found)


NOISES = pytest.mark.parametrize("noise", [normal, heavy_tailed, drifting])


def test_the_looks_together_spend_no_more_than_the_whole_rate():
    assert 0.999 < sum(map(rule.look_share, range(rule.FEWEST_PAIRS, 100_000))) <= 1


@NOISES
@pytest.mark.parametrize("sd", [0.025, 0.1])
def test_false_alarms_stay_under_one_percent_with_early_stopping(noise, sd):
    assert verdicts(gates(noise, sd))["regression"] <= 20


@NOISES
def test_false_alarms_stay_under_one_percent_of_gates_with_twenty_points(noise):
    random, alarms = np.random.default_rng(2), 0
    for _ in range(400):
        points = (0.06 * noise(random, (20, 12))).tolist()  # the early looks, where nearly all alarms arise
        alarms += any(gate(harms, 20)[0].verdict(LIMIT) == "regression" for harms in points)
    assert alarms <= 4


def test_the_same_data_fools_an_interval_that_is_not_corrected():
    harms, pairs = 0.1 * draws(normal), np.arange(1, LOOKS + 1)
    mean = harms.cumsum(axis=1)[:, 2:] / pairs[2:]
    variance = ((harms**2).cumsum(axis=1)[:, 2:] - pairs[2:] * mean**2) / (pairs[2:] - 1)
    low = mean - scipy.stats.t.ppf(0.975, pairs[2:] - 1) * np.sqrt(variance / pairs[2:])
    assert ((low > 0) & (mean > LIMIT)).any(axis=1).mean() > 0.05


@NOISES
@pytest.mark.parametrize("change", [0, LIMIT, 0.092])
def test_the_interval_covers_the_truth_where_the_gate_stops(noise, change):
    found = gates(noise, 0.025, change, count=1000)
    assert sum(estimate.low <= change <= estimate.high for estimate, _ in found) >= 950


@pytest.mark.parametrize(("sd", "most_pairs"), [(0.015, 5), (0.025, 7), (0.04, 13)])
def test_both_verdicts_come_in_few_pairs(sd, most_pairs):
    same, slower = gates(normal, sd), gates(normal, sd, math.log(1.096))
    assert verdicts(same)["pass"] + verdicts(same)["improvement"] >= 1980
    assert verdicts(slower)["regression"] >= 1990
    assert max(np.median([pairs for _, pairs in found]) for found in (same, slower)) <= most_pairs


@NOISES
def test_a_real_regression_almost_never_passes(noise):
    assert verdicts(gates(noise, 0.04, math.log(1.096)))["pass"] <= 6


def test_the_estimate_of_the_pairs_needed_is_where_the_verdict_comes():
    harms = [0.06, -0.06] * 100
    needed = rule.pairs_needed(harms[:8], LIMIT)
    assert needed == pytest.approx(gate(harms)[1], rel=0.25)
    assert rule.pairs_needed([2.0, -2.0, 2.0, -2.0], LIMIT) is None


def test_stored_trials_get_welchs_interval():
    old, new = [1.0, 1.2, 0.9, 1.1, 1.0], [1.4, 1.6, 1.3, 1.5, 1.4]
    test = scipy.stats.ttest_ind(new, old, equal_var=False)
    estimate = rule.unpaired(old, new, comparisons=2)
    assert estimate.low == pytest.approx(test.confidence_interval(0.99).low)
    assert estimate.high == pytest.approx(test.confidence_interval(0.92).high)

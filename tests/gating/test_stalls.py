"""Seeded gates on simulated machines, from each call's time to the verdict."""

import math
from collections import Counter
from statistics import median, stdev

import numpy as np
import pytest
from support import records

from steadybench.analysis.verdicts import rule
from steadybench.analysis.verdicts.criteria import Criteria
from steadybench.analysis.verdicts.pairs import Evidence
from steadybench.analysis.verdicts.verdict import SIDES
from steadybench.studies.match import schedule

# The share of calls that the machine stalls, and a stall's scale in calls. Their lengths have no finite variance.
QUIET, NOISY = (0.004, 0.5), (0.012, 2)
FAST, SLOW = 0.005, 2  # seconds a call
UNTIMED = 3  # the calls that a fresh worker makes before its turns


def times(random, machine, seconds, slower=1, every=0):
    """By side, turn and call. A stall on `every` call of the candidate raises its mean by a fifth."""
    burst, turns = schedule(seconds, 0)
    shape, (rate, scale) = (2, turns, burst), machine
    speed = random.normal(0, 0.02, (1, turns, 1)).cumsum(axis=1) + random.normal(0, 0.028, (2, turns, 1))
    found = np.exp(speed + random.normal(0, 0.004, (2, 1, 1))) * (1 + random.exponential(0.045, shape))
    found[:, :, 0] *= 1.1  # cold caches
    stalls = (random.random(shape) < rate) * scale * random.pareto(1.5, shape)
    if every:
        numbers = 1 + UNTIMED + np.arange(turns * burst).reshape(turns, burst)
        stalls[1] += (numbers % every == 0) * 0.2 * every * (found.mean() + 2 * rate * scale)
    found[1] *= slower
    return seconds * (found + stalls)


def gate(seed, *how, **change):
    """The comparison, and the pairs that the typical time alone would have needed."""
    random, evidence, harms, alone = np.random.default_rng(seed), Evidence("", Criteria()), [], 0
    while not evidence.pairs or (not evidence.is_enough() and evidence.pairs < 40):
        both = times(random, *how, **change)
        sides = [{"start_method": "", "ranks": [records.rank(side.ravel().tolist())]} for side in both]
        evidence.add({"burst": both.shape[2], "sides": dict(zip(SIDES, sides, strict=True))})
        harms.append(np.median(np.log(both[1].min(axis=1) / both[0].min(axis=1))))
        if not alone and rule.sequential(harms).verdict(math.log(1.05)) != "inconclusive":
            alone = len(harms)
    return next(evidence.comparisons(1)), alone or len(harms)


def test_the_quiet_machine_scatters_as_a_real_one_and_the_noisy_one_far_more():
    random = np.random.default_rng(0)
    quiet, noisy = ([times(random, machine, FAST) for _ in range(85)] for machine in (QUIET, NOISY))
    assert 0.012 < stdev(np.median(np.log(new.min(axis=1) / old.min(axis=1))) for old, new in quiet) < 0.016
    assert 0.02 < stdev(math.log(new.sum() / old.sum()) for old, new in quiet) < 0.05
    assert stdev(math.log(new.sum() / old.sum()) for old, new in noisy) > 0.08


EVERYWHERE = pytest.mark.parametrize("how", [(QUIET, FAST), (NOISY, FAST), (NOISY, SLOW)], ids=str)


@EVERYWHERE
def test_stalls_that_raise_the_mean_by_a_fifth_never_pass(how):
    found = Counter(gate(seed, *how, every=2 + seed % 9)[0].verdict for seed in range(40))
    assert found["regression"] >= 38 and found.keys() <= {"regression", "inconclusive"}


@EVERYWHERE
def test_no_change_passes_in_hardly_more_pairs_than_typical_time_alone_needs(how):
    gates = [gate(seed, *how) for seed in range(40)]
    assert Counter(found.verdict for found, _ in gates)["pass"] >= 39
    assert median(found.count for found, _ in gates) <= 1.25 * median(alone for _, alone in gates)


@EVERYWHERE
def test_a_slowdown_of_every_call_is_caught(how):
    assert {gate(seed, *how, slower=1.09)[0].verdict for seed in range(40)} == {"regression"}


def test_only_a_stall_that_most_pairs_lack_is_set_aside():
    typical, errors = [0.0, 0.01, -0.01, 0.0], [0.02] * 4
    assert rule.recurring(typical, [0.0, 0.01, -0.01, 0.9], errors) == pytest.approx([0, 0.01, -0.01, 0.04])
    assert rule.recurring(typical, [0.2, 0.21, 0.17, 0.22], errors) == pytest.approx([0.2, 0.21, 0.17, 0.22])

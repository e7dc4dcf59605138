"""The speed-up, from turns whose truth is known."""

import random

import pytest
from support import records

from steadybench.analysis.assemble import assemble
from steadybench.config.experiment import Experiment
from steadybench.studies.tradeoff import speedups


def side(turns):
    rank = records.rank([call for turn in turns for call in turn], turns={"calls": list(map(len, turns))})
    return assemble(Experiment.from_dict({"model": {"name_or_path": "a/b"}}), [], [records.trial(rank)])


def test_it_holds_while_the_machine_drifts_and_the_turns_hold_unequal_calls():
    rng, found = random.Random(0), []
    for _ in range(10):
        slow, fast = [], []
        for turn in range(12):
            load = rng.choice([1, 1, 2.5])
            spike = 4 if turn == 5 else 1  # it hits one side alone
            slow.append([0.03 * load * spike * rng.uniform(1, 1.05) for _ in range(3)])
            fast.append([0.05, *(0.01 * load * rng.uniform(1, 1.05) for _ in range(round(20 / load)))])  # a cold call
        found += speedups(side(slow), side(fast))
    assert found == pytest.approx([3] * 10, rel=0.02)

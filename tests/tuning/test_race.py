"""The statistics of a tune, on heats whose truth is known."""

import math
import random

import pytest

from steadybench.analysis.race import Gap, Standings, verdict

LIMIT = math.log(1.05)


def heat(seconds, rng, process=0.015, call=0.05, stalls=None):
    """The machine's speed changes from turn to turn, and each process has a speed of its own."""
    drift, sides = [math.exp(rng.gauss(0, 0.3)) for _ in range(8)], {}
    for name, own in seconds.items():
        own *= math.exp(rng.gauss(0, process))
        times = [own * level * math.exp(abs(rng.gauss(0, call))) for level in drift for _ in range(3)]
        times = [time + (stalls or {}).get(name, 0) * time * (n % 4 == 0) for n, time in enumerate(times)]
        sides[name] = {"ranks": [{"calls": [{"latency": time} for time in times], "batch_size": 1}]}
    return {"burst": 3, "sides": sides}


def confirmed(seconds, rng, metric="forward.latency", **noise):
    standings = Standings(metric, LIMIT)
    while True:
        standings.add(heat(seconds, rng, **noise))
        leader = standings.leader(list(seconds))
        gaps = [standings.confirmed(name, leader) for name in seconds if name != leader]
        if (found := verdict(gaps, LIMIT)) != "undecided":
            return found, leader, gaps[0]


def test_equal_points_seldom_have_a_winner_however_often_it_looks():
    rng = random.Random(0)
    assert sum(confirmed({"a": 1, "b": 1}, rng, process=0.03)[0] == "winner" for _ in range(30)) <= 1


@pytest.mark.parametrize("metric", ["forward.latency", "forward.throughput"])
def test_the_interval_at_the_stop_covers_the_true_gap(metric):
    rng = random.Random(1)
    found = [confirmed({"slow": 1.2, "fast": 1}, rng, metric) for _ in range(40)]
    assert {each[:2] for each in found} == {("winner", "fast")}
    assert sum(gap.low <= math.log(1.2) <= gap.high for *_, gap in found) >= 38


def test_a_point_that_stalls_is_judged_by_all_its_time():
    found, leader, gap = confirmed({"stalls": 1, "steady": 1.2}, random.Random(2), stalls={"stalls": 4})
    assert (found, leader) == ("winner", "steady") and gap.value == pytest.approx(math.log(2 / 1.2), abs=0.1)


def test_one_heat_drops_the_far_and_never_the_best():
    rng, seconds = random.Random(3), {f"p{step}": 1.05**step for step in range(7, -1, -1)}
    for _ in range(50):
        standings = Standings("forward.latency", LIMIT, [heat(seconds, rng)])
        dropped = {name for name, gap in standings.behind(standings.leader(list(seconds))).items() if gap.low > 0}
        assert {"p5", "p6", "p7"} <= dropped and "p0" not in dropped


@pytest.mark.parametrize(
    "gaps, expected",
    [
        ([Gap(0.2, 0.1, 0.3), Gap(0.08, 0.01, 0.15)], "winner"),
        ([Gap(0.2, 0.1, 0.3), Gap(0.08, -0.01, 0.17)], "undecided"),
        ([Gap(0.02, 0.01, 0.03)], "tie"),
        ([Gap(0.01, -0.02, 0.04), Gap(0.2, 0.1, 0.3)], "tie"),
        ([Gap(0.01, -0.02, 0.04), Gap(0.1, -0.1, 0.3)], "undecided"),
        ([Gap(0.0)], "undecided"),
    ],
)
def test_the_leader_is_held_against_every_rival(gaps, expected):
    assert verdict(gaps, LIMIT) == expected

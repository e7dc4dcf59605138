"""Turns inside a generate call."""

import json
import os
from statistics import median

from steadybench.analysis.verdicts.pairs import Needs
from steadybench.compose.composer import Composer
from steadybench.core import tokens
from steadybench.measure.clocks import Clock
from steadybench.studies import match
from steadybench.studies.bench import Bench, Entrant, Observer
from steadybench.system import cpu


def test_the_clock_stops_while_a_call_waits_at_a_token():
    now = [0.0]
    clock = Clock(lambda: now[0])
    clock.at_mark = lambda made: now.__setitem__(0, now[0] + 100)

    def call():
        for seconds in (3, 1, 1):
            now[0] += seconds
            clock.mark()
        now[0] += 0.5

    assert (clock.time(call)[0], clock.marks()) == (5.5, [3, 4, 5])


def test_sides_go_through_their_calls_side_by_side_and_give_more_first_tokens(bench, known, tmp_path, monkeypatch):
    monkeypatch.setattr(match, "MOST_TURNS", 2)
    journal = tmp_path / "journal"
    shared = [*known, "scenario.new_tokens=12", "model.overrides.token_seconds=0.007"]
    shared += [f"model.overrides.journal={journal}"]
    sides = [
        Entrant(Composer().experiment([*shared, f"model.overrides.prefill_seconds={s}"]), tmp_path / "log", name)
        for name, s in (("baseline", 0.002), ("candidate", 0.012))
    ]
    with Bench(Observer()) as ours:
        game = match.Match(ours, sides, fewest=4)
        whole, cut = game.play(Needs(True, True, False)), game.play(Needs(False, True, False))
    old, new = whole["sides"]["baseline"], whole["sides"]["candidate"]
    assert (whole["burst"], whole["tokens"]) == (1, 4)
    calls = old["ranks"][0]["calls"]
    assert {call["new_tokens"] for call in calls} == {12} and len(calls) == len(new["ranks"][0]["calls"]) >= 4
    # A wait that was counted would make every fourth gap five times as long.
    waited = [call["token_times"][5] - call["token_times"][4] for call in calls]
    assert min(waited) < 2 * median(tokens.gaps(old["ranks"]))
    assert [len(burst) for burst in new["first_tokens"]] == [3] * 4 and min(map(min, new["first_tokens"])) >= 0.012
    assert not cut["sides"]["baseline"]["ranks"][0]["calls"] and cut["sides"]["baseline"]["first_tokens"]
    pids = [json.loads(line)["pid"] for line in journal.read_text().splitlines()]
    last = pids[2 * (3 + 4 * 3) :][: 2 * len(calls)]  # after each side's warm-up and first tokens
    assert all(one != other for one, other in zip(last[::2], last[1::2], strict=True))  # each call beside its rival


def test_a_turn_starts_where_the_last_ended_and_leaves_the_worker_free(bench, tmp_path, monkeypatch):
    cores = cpu.allowed_cores()
    assert cpu.last_core(os.getpid()) in cores
    monkeypatch.setattr(cpu, "last_core", lambda pid: cores[-1])
    (tmp_path / "where.py").write_text(
        "import os\ndef factory():\n    own = os.sched_setaffinity\n"
        "    def told(pid, cores):\n        own(pid, cores)\n"
        "        print(*sorted(cores), file=open(__file__ + '.moves', 'a'))\n"
        "    os.sched_setaffinity = told\n    return lambda: None"
    )
    point = Composer().experiment(["backend=python", "model=custom", f"model.factory={tmp_path}/where.py:factory"])
    entrants = [Entrant(point, tmp_path / "log", name) for name in "ab"]
    with Bench(Observer()) as ours, ours.heat(entrants) as heat:
        for order in heat.orders(2):
            heat.turn(order, lambda player: player.burst(1))
    moves = [set(map(int, line.split())) for line in (tmp_path / "where.py.moves").read_text().splitlines()]
    assert moves == [{cores[-1]}, set(cores)] * 4

"""Heats of more than two, on a model whose times and faults are known."""

import json
import time
from collections import Counter

import psutil
import pytest

from steadybench.compose.composer import Composer
from steadybench.studies.bench.bench import Bench, Observer
from steadybench.studies.bench.player import Entrant, EntrantFailure


@pytest.fixture
def entrant(bench, known, tmp_path, monkeypatch):
    def make(name, *overrides):
        monkeypatch.delenv("PYTEST_CURRENT_TEST", raising=False)
        shared = ("scenario.method=forward", f"model.overrides.journal={tmp_path / name}")
        return Entrant(Composer().experiment([*known, *shared, *overrides]), tmp_path / "log", name)

    return make


def test_many_take_turns_and_the_rest_go_on_when_one_leaves_or_fails(entrant, tmp_path):
    broken = entrant("broken", "model.overrides.fault=raise", "model.overrides.fault_after=7")
    stays, also, dropped = map(entrant, ("stays", "also", "dropped"))
    with Bench(Observer()) as bench, bench.heat([stays, also, dropped, broken]) as heat:
        orders = heat.orders(4)
        assert Counter(map(tuple, orders)) == Counter(tuple(order[::-1]) for order in orders)
        for order in orders[:2]:
            heat.turn(order, lambda player: player.burst(2))
        sides = {"dropped": heat.leave(dropped)}
        with pytest.raises(EntrantFailure, match="gave up") as failure:
            heat.turn([broken], lambda player: player.burst(2))
        pids = {
            name: json.loads((tmp_path / name).read_text().splitlines()[0])["pid"]
            for name in ("stays", "broken", "dropped")
        }
        assert failure.value.entrant is broken and [name for name in pids if psutil.pid_exists(pids[name])] == ["stays"]
        for order in orders[2:]:
            heat.turn(order, lambda player: player.burst(2))
        sides |= {each.name: heat.leave(each) for each in (stays, also)}
    assert {name: len(side["ranks"][0]["calls"]) for name, side in sides.items()} == {
        "dropped": 4,
        "stays": 8,
        "also": 8,
    }


def test_the_timeout_counts_only_a_workers_own_time(entrant, monkeypatch):
    waits = entrant("waits", "launcher.timeout=100")
    with Bench(Observer()) as bench, bench.heat([waits], timed=False) as heat:
        clock = time.monotonic
        monkeypatch.setattr(time, "monotonic", lambda: clock() + 200)  # as if another had had a long turn
        heat.turn([waits], lambda player: player.burst(1))
        assert len(heat.leave(waits)["ranks"][0]["calls"]) == 1

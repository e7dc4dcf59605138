"""Heats of more than two, on a model whose times and faults are known."""

import json
import time
from collections import Counter

import psutil
import pytest
from support.commands import wait_for

from steadybench.compose.composer import Composer
from steadybench.studies.bench import Bench, Entrant, EntrantFailure, Observer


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


SERVED = """
import subprocess
from steadybench.engines.python import PythonEngine

def factory():
    server = subprocess.Popen(["sleep", "600"])
    own = PythonEngine.pids
    PythonEngine.pids = lambda self: [*own(self), server.pid]
    open(__file__ + ".pid", "w").write(str(server.pid))
    return lambda: None
"""


def test_every_process_of_an_engine_is_paused_until_its_turn(bench, tmp_path):
    (tmp_path / "served.py").write_text(SERVED)
    point = Composer().experiment(["backend=python", "model=custom", f"model.factory={tmp_path}/served.py:factory"])
    busy = Entrant(point, tmp_path / "log", idle_cores=1)
    with Bench(Observer()) as ours, ours.heat([busy]) as heat:
        server = psutil.Process(int((tmp_path / "served.py.pid").read_text()))

        def play(player):
            player.burst(1)
            wait_for(lambda: server.status() == server.parent().status() == psutil.STATUS_SLEEPING, 30)

        for _ in range(2):
            wait_for(lambda: server.status() == server.parent().status() == psutil.STATUS_STOPPED, 30)
            heat.turn([busy], play)
    assert not server.is_running()


@pytest.mark.slow
def test_a_worker_that_waits_for_its_errand_is_watched_through_it(bench, tmp_path):
    """It is itself idle for longer than its patience."""
    (tmp_path / "errand.py").write_text(
        "import time\ndef send(session): return session.aside('errand.work')\n"
        "def work(session):\n    end = time.monotonic() + 4\n    while time.monotonic() < end: pass\n    return 'done'"
    )
    words = ["backend=python", "model=custom", "model.factory=errand:send", f"launcher.env.PYTHONPATH={tmp_path}"]
    point = Composer().experiment(words)
    with Bench(Observer()) as ours:
        ours.ask(Entrant(point, tmp_path / "log"), "builtins.callable")  # starts the fork server
        assert ours.ask(Entrant(point, tmp_path / "log", patience=1.5), "errand.send") == ["done"]

"""The keeper and its worker, also on systems that stand in for others. None of these workers loads a model."""

import os
import re
import sys
from pathlib import Path

import pytest
from support.commands import QUICK

from steadybench.compose.composer import Composer
from steadybench.core.errors import PointFailure
from steadybench.launchers import interpreter
from steadybench.launchers.base import Launchers

JOBS = "support.light_jobs"


@pytest.fixture
def spawn(experiment, tmp_path, monkeypatch):
    """Starts a worker whose keeper has first run some code."""
    boot = interpreter.BOOT

    def begin(prelude=""):
        script = tmp_path / "boot.py"
        script.write_text(
            "import os, pathlib, sys\nfrom steadybench.launchers import keeper\nfrom steadybench.system import cgroup\n"
            f"{prelude}\nkeeper.keep(*map(int, sys.argv[2:]))"
        )
        monkeypatch.setattr(interpreter, "BOOT", script if prelude else boot)
        point = experiment("backend.model=any", "launcher.start_method=spawn", "launcher.timeout=60")
        return Launchers(many=False).start(point, tmp_path / "worker.log")

    return begin


@pytest.fixture
def container(spawn, tmp_path):
    """Starts a worker in a stand-in cgroup, whose parent has a limit of 400 MiB."""

    def begin(dies_as_a_group):
        files = {
            "membership": "0::/pod/box",
            "pod/memory.max": 400 * 2**20,
            "pod/box/memory.oom.group": dies_as_a_group,
        }
        (tmp_path / "pod" / "box").mkdir(parents=True, exist_ok=True)
        for name, text in (files | {"pod/memory.stat": "anon 0"}).items():
            (tmp_path / name).write_text(f"{text}\n")
        return spawn(f"cgroup.ROOT = pathlib.Path({str(tmp_path)!r}); cgroup.MEMBERSHIP = cgroup.ROOT / 'membership'")

    return begin


def test_a_worker_is_stopped_before_the_kernel_kills_its_whole_group(container, tmp_path):
    stat = str(tmp_path / "pod" / "memory.stat")
    with container(dies_as_a_group=1) as worker:
        assert worker.ask(f"{JOBS}.seem_to_hold", stat=stat, mib=300, seconds=0.2) == [300]
        with pytest.raises(PointFailure, match="memory ran out") as caught:
            worker.ask(f"{JOBS}.seem_to_hold", stat=stat, mib=380, seconds=50)
    assert caught.value.status == "out_of_memory" and not Path(f"/proc/{worker.pid}").exists()


def test_where_the_kernel_takes_only_the_worker_it_may_use_all_memory(container, tmp_path):
    with container(dies_as_a_group=0) as worker:
        assert worker.ask(f"{JOBS}.seem_to_hold", stat=str(tmp_path / "pod" / "memory.stat"), mib=399, seconds=0.2)


def test_on_macos_the_worker_is_not_forked(spawn):
    with spawn("sys.platform = 'darwin'; del os.fork") as worker:
        assert worker.ask(f"{JOBS}.platform") == [sys.platform]  # a fork would have the keeper's
        assert os.getpgid(worker.pid) == worker.pid
        with pytest.raises(PointFailure, match="exited with code 7"):
            worker.ask(f"{JOBS}.end", code=7)


def test_on_macos_a_fork_server_is_refused(experiment, monkeypatch):
    point = experiment("backend.model=any", "launcher.start_method=forkserver")
    monkeypatch.setattr(sys, "platform", "darwin")
    with pytest.raises(PointFailure, match="only on Linux"):
        interpreter.Interpreter.of(point)


def test_a_failures_own_lines_arrive_as_they_are(spawn, tmp_path):
    message = 'Traceback (most recent call last):\n  File "net.py", line 3\n    out  of memory\nValueError: x'
    with pytest.raises(PointFailure) as caught, spawn() as worker:
        worker.ask(f"{JOBS}.fail", message=message)
    assert (str(caught.value), caught.value.status) == (message, "error")
    assert "worker.py" not in (tmp_path / "worker.log").read_text()


def test_a_callables_worker_imports_no_library_and_logs_none_of_our_frames(tmp_path):
    (tmp_path / "own.py").write_text("def fine():\n    return int\n\ndef faulty():\n    return lambda: 1 / 0\n")

    def start(name):
        own = ["backend=python", "model=custom", f"model.factory={tmp_path / 'own.py'}:{name}"]
        return Launchers(many=False).start(Composer().experiment([*own, *QUICK]), tmp_path / f"{name}.log")

    with start("fine") as worker:
        worker.ask("steadybench.launchers.worker.trial")
        assert set(worker.ask(f"{JOBS}.foreign_modules")[0]) <= {
            "steadybench",
            "pynvml",
            "own",
            "support",
            "sitecustomize",
        }
    with pytest.raises(PointFailure, match="ZeroDivisionError"), start("faulty") as worker:
        worker.ask("steadybench.launchers.worker.trial")
    assert re.findall(r'File ".*/(.*)"', (tmp_path / "faulty.log").read_text()) == ["own.py"]

import os
import subprocess
import sys
import time

import pytest

from steadybench.core.errors import PointFailure
from steadybench.studies.bench.watchdog import Watchdog


@pytest.fixture
def compiler():
    """A process that sleeps while its child works."""
    work = "import select, sys\nwhile not select.select([sys.stdin], [], [], 0)[0]: pass"
    wait = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {work!r}])"
    with subprocess.Popen([sys.executable, "-c", wait], stdin=subprocess.PIPE) as process:
        yield process.pid


def wait(watchdog, pid, phase, seconds):
    watchdog.new_worker(pid)
    with watchdog.watching(phase):
        time.sleep(seconds)


@pytest.mark.slow
def test_only_a_side_that_neither_works_nor_downloads_is_idle(compiler):
    watchdog = Watchdog(0.5, None, compiles=True)
    wait(watchdog, compiler, "first call", 1.2)
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as idle:
        wait(watchdog, idle.pid, "downloading", 1)
        with pytest.raises(PointFailure, match="used no CPU"):
            wait(watchdog, idle.pid, "first call", 30)


def test_an_endless_loop_ends_too(compiler):
    with pytest.raises(PointFailure, match="hangs"):
        wait(Watchdog(0.1, None, compiles=False), compiler, "first call", 30)


def test_the_timeout_counts_only_the_sides_own_time():
    watchdog = Watchdog(60, 0.5, compiles=False)
    wait(watchdog, os.getpid(), "loading", 0)
    time.sleep(0.6)
    with watchdog.watching("timed calls", 0.01):
        time.sleep(0.01)
    with pytest.raises(PointFailure, match=r"launcher\.timeout"), watchdog.watching("timed calls", 0.01):
        time.sleep(30)


def test_a_side_that_waits_for_its_errand_is_neither_idle_nor_out_of_time(compiler):
    watchdog = Watchdog(0.2, 0.3, compiles=False)
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as idle:
        errand = [compiler]
        watchdog.new_worker(idle.pid, lambda: errand[0])
        with watchdog.watching("exporting"):
            time.sleep(0.7)
        errand[0] = None
        with pytest.raises(PointFailure), watchdog.watching("first call"):
            time.sleep(30)

import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from steadybench.core.errors import PointFailure
from steadybench.launchers.channel import Channel
from steadybench.measure.session import Progress, Stage
from steadybench.studies.watchdog import Watchdog


@pytest.fixture
def compiler():
    """A process that sleeps while its child works."""
    work = "import select, sys\nwhile not select.select([sys.stdin], [], [], 0)[0]: pass"
    wait = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {work!r}])"
    with subprocess.Popen([sys.executable, "-c", wait], stdin=subprocess.PIPE) as process:
        yield process.pid


@pytest.fixture
def idle():
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as process:
        yield process.pid


def wait(patience, pids, seconds, step=None, heavy=True, expected=None):
    """For an answer that never comes."""
    watchdog = Watchdog(patience, lambda: pids, lambda: heavy)
    ours, theirs = socket.socketpair()
    with ours, theirs, watchdog.watching("first call", expected), suppress(TimeoutError):
        if step:
            watchdog.progressed(step)
        Channel(ours).receive(time.monotonic() + seconds)


@pytest.mark.slow
def test_a_side_is_idle_only_if_all_its_processes_are(compiler, idle):
    wait(0.5, [idle, compiler], 1.2)
    with pytest.raises(PointFailure, match="used no CPU"):
        wait(0.5, [idle], 30)


def test_the_stage_excuses_a_wait_and_the_label_does_not(idle):
    wait(0.05, [idle], 0.3, Progress("fetching", stage=Stage.DOWNLOADING))
    with pytest.raises(PointFailure, match=r"used no CPU .*last step: downloading"):
        wait(0.05, [idle], 30, Progress("downloading"))


def test_an_endless_loop_ends_too(compiler):
    with pytest.raises(PointFailure, match="hangs"):
        wait(0.1, [compiler], 30, heavy=False)


def test_each_thread_has_its_own(idle):
    with ThreadPoolExecutor(2) as pool:
        patient, hasty = (pool.submit(wait, patience, [idle], 0.5, expected=0.001) for patience in (60, 0.05))
    assert patient.exception() is None and "where 0.001 s was expected" in str(hasty.exception())

"""Tells a side that hangs from one that is slow. A timer's signal breaks the wait, so the parent need not poll."""

import math
import signal
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from steadybench.core.errors import PointFailure, timed_out
from steadybench.system import processes

_SLOWDOWN = 20  # a step that has been timed before may take this many times as long
_FIRST_TIME = 8  # in units of `patience`: a step that keeps working, and has never been timed,
_HEAVY = 60  # and one that loads, compiles, exports or calibrates
_IDLE_TICKS = 2


def cpu_ticks(pid: int | None) -> int | None:
    """The CPU time of a process and all below it, such as a compiler. None where the system does not tell."""
    children, ticks = defaultdict(list), {}
    for process in processes.running():
        children[process.parent].append(process.pid)
        ticks[process.pid] = process.ticks
    if pid is None or pid not in ticks:
        return None
    family = [pid]
    for member in family:
        family += children[member]
    return sum(ticks[member] for member in family)


class Watchdog:
    """For one side of one point. `timeout` is launcher.timeout, and counts only the time that a worker is at work."""

    def __init__(self, patience: float, timeout: float | None, compiles: bool) -> None:
        self._patience, self._timeout, self._compiles = patience, timeout or math.inf, compiles
        self.new_worker(None)

    def new_worker(self, pid: int | None, aside: Callable[[], int | None] = lambda: None) -> None:
        """`aside` gives the process that is running an errand for the worker, such as an export, while it waits."""
        self._pid, self._aside, self._worked, self._counted_to = pid, aside, 0.0, time.monotonic()

    def _time_left(self) -> float:
        now = time.monotonic()
        if self._pid and not self._aside():
            self._worked += now - self._counted_to
        self._counted_to = now
        return self._timeout - self._worked

    def progressed(self, phase: str) -> None:
        self._time_left()
        self._phase = phase
        self._progressed_at = self._active_at = time.monotonic()
        self._ticks: int | None = None

    @contextmanager
    def watching(self, phase: str, expected: float | None = None) -> Iterator[None]:
        """Raises PointFailure from within the block. `expected` is the seconds that the step took before."""
        started = self._counted_to = time.monotonic()
        self.progressed(phase)

        def wait() -> None:
            step = self._patience / 4 if expected is None else max(self._patience, _SLOWDOWN * expected)
            signal.setitimer(signal.ITIMER_REAL, min(max(0.001, min(step, self._time_left())), 1e8))

        def check(*_: object) -> None:
            if self._time_left() <= 0:
                raise timed_out(self._timeout, self._phase)
            if expected is not None:
                spent = time.monotonic() - started
                raise self._hang(f"gave no answer in {spent:.0f} s, where {expected:.2g} s was expected")
            self._check_first_time()
            wait()

        previous = signal.signal(signal.SIGALRM, check)
        try:
            wait()
            yield
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
            signal.signal(signal.SIGALRM, previous)
            self._time_left()

    def _check_first_time(self) -> None:
        if self._phase.startswith("downloading"):  # the hub's client has its own timeouts
            return
        now, ticks = time.monotonic(), cpu_ticks(self._aside() or self._pid)
        if ticks is None or self._ticks is None or abs(ticks - self._ticks) > _IDLE_TICKS:
            self._active_at = now
        self._ticks = ticks
        if now - self._active_at >= self._patience and self._phase != "reading the model":  # it may wait for the hub
            raise self._hang(f"gave no answer and used no CPU for {now - self._active_at:.0f} s")
        heavy = self._compiles or self._phase == "loading" or self._aside()
        if now - self._progressed_at >= self._patience * (_HEAVY if heavy else _FIRST_TIME):
            raise self._hang(f"gave no answer in {now - self._progressed_at:.0f} s")

    def _hang(self, seen: str) -> PointFailure:
        return PointFailure(
            f"The worker hangs: it {seen} (last step: {self._phase}), and was stopped. If it is only slow, raise "
            f"--hang-after from {self._patience:g}.",
            "timeout",
        )

"""Tells a side that hangs from one that is slow. A timer's signal breaks the wait, so the parent need not poll."""

import math
import signal
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from steadybench.errors import PointFailure

_SLOWDOWN = 20  # a step that has been timed before may take this many times as long
_FIRST_TIME = 8  # in units of `patience`: a step that keeps working, and has never been timed,
_HEAVY = 60  # and one that loads or compiles
_IDLE_TICKS = 2


def cpu_ticks(pid: int | None) -> int | None:
    """The CPU time of a process and all below it, such as a compiler. None where the system does not tell."""
    children, ticks = defaultdict(list), {}
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError, IndexError):
            fields = stat.read_bytes().rpartition(b")")[2].split()
            children[int(fields[1])].append(int(stat.parent.name))
            ticks[int(stat.parent.name)] = sum(map(int, fields[11:15]))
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

    def new_worker(self, pid: int | None) -> None:
        self._pid, self._worked = pid, 0.0

    def progressed(self, phase: str) -> None:
        self._phase = phase
        self._progressed_at = self._active_at = time.monotonic()
        self._ticks: int | None = None

    @contextmanager
    def watching(self, phase: str, expected: float | None = None) -> Iterator[None]:
        """Raises PointFailure from within the block. `expected` is the seconds that the step took before."""
        self.progressed(phase)
        started = time.monotonic()
        left = self._timeout - self._worked if self._pid else math.inf

        def wait() -> None:
            step = self._patience / 4 if expected is None else max(self._patience, _SLOWDOWN * expected)
            signal.setitimer(signal.ITIMER_REAL, min(max(0.001, min(step, started + left - time.monotonic())), 1e8))

        def check(*_: object) -> None:
            spent = time.monotonic() - started
            if spent >= left:
                raise PointFailure(
                    f"The worker passed launcher.timeout={self._timeout:g} seconds and was stopped (last step: "
                    f"{self._phase}). Raise the timeout, or ask for less work.",
                    "timeout",
                )
            if expected is not None:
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
            self._worked += time.monotonic() - started

    def _check_first_time(self) -> None:
        if self._phase.startswith("downloading"):  # the hub's client has its own timeouts
            return
        now, ticks = time.monotonic(), cpu_ticks(self._pid)
        if ticks is None or self._ticks is None or abs(ticks - self._ticks) > _IDLE_TICKS:
            self._active_at = now
        self._ticks = ticks
        if now - self._active_at >= self._patience and self._phase != "reading the model":  # it may wait for the hub
            raise self._hang(f"gave no answer and used no CPU for {now - self._active_at:.0f} s")
        heavy = self._compiles or self._phase == "loading"
        if now - self._progressed_at >= self._patience * (_HEAVY if heavy else _FIRST_TIME):
            raise self._hang(f"gave no answer in {now - self._progressed_at:.0f} s")

    def _hang(self, seen: str) -> PointFailure:
        return PointFailure(
            f"The worker hangs: it {seen} (last step: {self._phase}), and was stopped. If it is only slow, raise "
            f"--hang-after from {self._patience:g}.",
            "timeout",
        )

"""The timed region. Every time that steadybench reports for a call is taken here."""

import time
from collections.abc import Callable
from typing import Any


class Clock:
    """For a device that has finished its work when a call returns."""

    def __init__(self, now: Callable[[], float] = time.perf_counter) -> None:
        self.now = now
        self._start = 0.0
        self._marks: list[float] = []

    def time(self, call: Callable[[], Any]) -> tuple[float, Any]:
        self.synchronize()
        self.begin()
        start = self._start = self.now()
        output = call()
        self.synchronize()
        return self.now() - start, output

    def synchronize(self) -> None:
        pass

    def begin(self) -> None:
        self._marks.clear()

    def mark(self) -> None:
        """Called inside the timed region, once for each new token."""
        self._marks.append(self.now())

    def marks(self) -> list[float]:
        """Seconds from the start of the last call to each of its marks."""
        return [mark - self._start for mark in self._marks]

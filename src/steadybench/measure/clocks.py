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
        self.at_mark: Callable[[int], None] | None = None  # gets the call's marks so far; the clock stops for it

    def time(self, call: Callable[[], Any]) -> tuple[float, Any]:
        self.synchronize()
        self.begin()
        self._start = self.now()
        output = call()
        self.synchronize()
        return self.now() - self._start, output

    def synchronize(self) -> None:
        pass

    def begin(self) -> None:
        self._marks.clear()

    def mark(self) -> None:
        """Called inside the timed region, once for each new token."""
        self._marks.append(self.now() - self._start)
        if self.at_mark:
            self.at_mark(len(self._marks))
            self._start = self.now() - self._marks[-1]

    def marks(self) -> list[float]:
        """Seconds from the start of the last call to each of its marks."""
        return list(self._marks)

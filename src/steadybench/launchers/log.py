"""A worker's log. Everything passes through here, so no secret that a library prints reaches the file."""

import io
import os
import threading
from collections import deque
from contextlib import suppress
from datetime import datetime
from pathlib import Path

from steadybench.core import redact


class Log(io.TextIOBase):
    def __init__(self, path: Path) -> None:
        self._path = path
        self.prefix = ""  # tells apart the processes that share a file
        self._partial = ""
        self._pumps: list[threading.Thread] = []
        self.tail: deque[str] = deque(maxlen=5)
        self.write(f"--- {datetime.now().astimezone().isoformat(timespec='seconds')}\n")
        self.tail.clear()

    def write(self, text: str) -> int:
        # Whole lines only, since a secret may be split between two writes.
        whole, newline, self._partial = (self._partial + text).rpartition("\n")
        if newline:
            whole = redact.scrub(whole)
            self.tail.extend(line for line in whole.splitlines() if line.strip())
            # A full disk is reported when the result is written; it must not stall the worker here.
            with suppress(OSError), self._path.open("a", encoding="utf-8", errors="replace") as file:
                file.write("".join(f"{self.prefix}{line}\n" for line in whole.split("\n")))
        return len(text)

    def pipe(self) -> int:
        """A descriptor for another process to write to. The caller closes it once it has been handed over."""
        read_end, write_end = os.pipe()

        def pump() -> None:
            with open(read_end, encoding="utf-8", errors="replace") as lines:
                for line in lines:
                    self.write(line)

        self._pumps.append(threading.Thread(target=pump, daemon=True))
        self._pumps[-1].start()
        return write_end

    def drain(self) -> None:
        """Wait for the last words of processes that have ended."""
        for pump in self._pumps:
            pump.join(timeout=5)
        if self._partial:
            self.write("\n")

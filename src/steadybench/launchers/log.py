"""A worker's log. Everything passes through here, so no secret that a library prints reaches the file."""

import io
import os
import threading
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import BinaryIO

from steadybench.core import redact


class Log(io.TextIOBase):
    def __init__(self, path: Path) -> None:
        self._path = path
        self.prefix = ""  # tells apart the processes that share a file
        self._partial = ""
        self._pump: threading.Thread | None = None
        self.write(f"--- {datetime.now().astimezone().isoformat(timespec='seconds')}\n")
        self.last_words = ""

    def write(self, text: str) -> int:
        # Whole lines only, since a secret may be split between two writes.
        whole, newline, self._partial = (self._partial + text).rpartition("\n")
        if newline:
            whole = redact.scrub(whole)
            if whole.strip():
                self.last_words = whole.rstrip().splitlines()[-1]
            # A full disk is reported when the result is written; it must not stall the worker here.
            with suppress(OSError), self._path.open("a", encoding="utf-8", errors="replace") as file:
                file.write("".join(f"{self.prefix}{line}\n" for line in whole.split("\n")))
        return len(text)

    def pipe(self) -> BinaryIO:
        """A file for another process to write to. The caller closes it once it has been handed over."""
        read_end, write_end = os.pipe()

        def pump() -> None:
            with open(read_end, encoding="utf-8", errors="replace") as lines:
                for line in lines:
                    self.write(line)

        self._pump = threading.Thread(target=pump, daemon=True)
        self._pump.start()
        return open(write_end, "wb")

    def drain(self) -> None:
        """Wait for the last words of processes that have ended."""
        if self._pump:
            self._pump.join(timeout=5)
        if self._partial:
            self.write("\n")

"""Picks the subcommand, and turns every expected failure into a message and an exit code."""

import atexit
import errno
import gc
import importlib
import io
import os
import signal
import sys
from collections.abc import Sequence
from typing import Any, TextIO

from steadybench.core import redact
from steadybench.core.errors import EXIT_FAILED, EXIT_INTERRUPTED, SteadybenchError, require_posix

# Each is a module of this package with `main(arguments) -> exit code`.
COMMANDS = {
    "plan": "check a run or a sweep, list its points and estimate their memory",
    "tune": "find the best point of a sweep, within your bounds, and confirm it",
    "gate": "measure two variants against each other now, and give a verdict",
    "bisect": "find the commit that made it slower",
    "history": "find the nights on which stored results moved",
    "compare": "judge two sets of stored results",
    "tradeoff": "a model and its quantized form side by side: quality, speed and size",
    "show": "print stored results, sorted and filtered",
    "report": "write stored results as one HTML file",
    "cache": "list or prune converted models and checkouts",
}
_FILTERS = ("show", "plan", "report")  # their output is their work, so they end with its reader, as in `show | head`


class _Unread(io.FileIO):
    """Output that may lose its reader or its terminal. The measuring goes on, and the exit code stays true."""

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError as error:
            if error.errno not in (errno.EPIPE, errno.EIO, errno.EBADF):
                raise
            return len(data)


def _output(descriptor: int, given: TextIO | None, kind: type[io.FileIO]) -> TextIO:
    raw = io.BufferedWriter(kind(descriptor, "w", closefd=False))
    return io.TextIOWrapper(raw, given.encoding if given else "utf-8", "replace", line_buffering=True)


def _hang_up(number: int, _: object) -> None:
    signal.signal(number, signal.SIG_IGN)  # the kernel and the shell each send one
    raise KeyboardInterrupt


def _own_the_process(command: str) -> None:
    gc.set_threshold(100_000)  # imports make little garbage, and scanning for it takes a tenth of a short command
    atexit.register(gc.freeze)  # as does the last scan
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # a scheduler's way to say Ctrl-C
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as under nohup
        signal.signal(signal.SIGHUP, _hang_up)
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:  # or a worker's socket would take a closed one's place
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
    sys.stdout = _output(1, sys.stdout, io.FileIO if command in _FILTERS else _Unread)
    sys.stderr = _output(2, sys.stderr, _Unread)


def _start_importing(command: str, words: list[str]) -> None:
    sweeps = command == "run" and not {"-m", "--multirun"}.isdisjoint(words)
    if (sweeps or command in ("gate", "tune", "bisect")) and {"-h", "--help"}.isdisjoint(words):
        from steadybench.launchers import forkserver

        atexit.register(forkserver.end_head_start)
        forkserver.head_start(words)


def _complain(heading: str, error: BaseException) -> None:
    lines = [f"{heading}{error}", *getattr(error, "__notes__", ())]
    print(redact.scrub("\n".join(lines)), file=sys.stderr)


def main(arguments: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if arguments is None else arguments)
    for word in words:
        redact.remember_in_text(word)
    command = words.pop(0) if words and words[0] in COMMANDS else "run"
    try:
        require_posix()
        if arguments is None:
            _own_the_process(command)
            _start_importing(command, words)
        code: int = importlib.import_module(f"steadybench.cli.{command}").main(words)
        sys.stdout.flush()
    except SteadybenchError as error:
        _complain("error: ", error)
        return error.exit_code
    except KeyboardInterrupt as interrupt:
        _complain("Interrupted.", interrupt)
        return EXIT_INTERRUPTED
    except OSError as error:
        if arguments is None:  # or Python would fail on the same output again as it ends
            os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        if isinstance(error, BrokenPipeError):  # as in `bench show | head`
            return 128 + signal.SIGPIPE
        _complain("error: ", error)
        return EXIT_FAILED
    return code

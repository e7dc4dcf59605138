"""Picks the subcommand, and turns every expected failure into a message and an exit code."""

import importlib
import io
import os
import signal
import sys
from collections.abc import Sequence

from steadybench.core import redact
from steadybench.core.errors import EXIT_FAILED, EXIT_INTERRUPTED, SteadybenchError

# Each is a module of this package with `main(arguments) -> exit code`.
COMMANDS = {
    "plan": "check a run or a sweep, list its points and estimate their memory",
    "gate": "measure two variants against each other now, and give a verdict",
    "compare": "judge two sets of stored results",
    "tradeoff": "a model and its quantized form side by side: quality, speed and size",
    "show": "print stored results, sorted and filtered",
    "report": "write stored results as one HTML file",
}


def _complain(heading: str, error: BaseException) -> None:
    lines = [f"{heading}{error}", *getattr(error, "__notes__", ())]
    print(redact.scrub("\n".join(lines)), file=sys.stderr)


def main(arguments: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if arguments is None else arguments)
    if arguments is None:
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # a scheduler's way to say Ctrl-C
        for stream in (sys.stdout, sys.stderr):
            if isinstance(stream, io.TextIOWrapper):
                stream.reconfigure(errors="replace")
    for word in words:
        redact.remember_in_text(word)
    command = words.pop(0) if words and words[0] in COMMANDS else "run"
    try:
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

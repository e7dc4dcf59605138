"""The failures a user can meet, each with its exit code. A message gives the cause and the next step."""

import difflib
import sys
from collections.abc import Iterable

EXIT_OK = 0
EXIT_FAILED = 1
EXIT_REFUSED = 2
EXIT_INCONCLUSIVE = 3
EXIT_INTERRUPTED = 130


class SteadybenchError(Exception):
    """The base of every error that is shown as a message and not as a traceback."""

    exit_code = EXIT_FAILED


class ConfigError(SteadybenchError):
    """An unknown key or a wrong value. It stops a whole sweep."""

    exit_code = EXIT_REFUSED

    def __init__(self, message: str, key: str | None = None) -> None:
        super().__init__(message)
        self.key = key  # the dotted key at fault, if it is one key


class Unsupported(ConfigError):
    """Valid settings that cannot work together, or cannot work here. In a sweep it costs only its own point."""


class StoreError(SteadybenchError):
    """A result could not be written or read."""


class PointFailure(SteadybenchError):
    """A worker ended without its answer. `status` is the status of the point."""

    def __init__(self, message: str, status: str = "error") -> None:
        super().__init__(message)
        self.status = status


def require_posix() -> None:
    """Before any import that Windows lacks."""
    if sys.platform.startswith("win"):
        raise Unsupported("steadybench runs on Linux and macOS. On Windows, run it in WSL.")


def suggest(given: object, known: Iterable[str], noun: str = "choices") -> str:
    """The end of a refusal: the nearest known word, if one is near, and all of them."""
    words = list(known)
    nearest = difflib.get_close_matches(str(given), words, n=1)
    guess = f"Did you mean {nearest[0]}? " if nearest else ""
    return f"{guess}Valid {noun}: {', '.join(words)}."


def missing_package(needed_by: str, package: str, extra: str | None = None) -> Unsupported:
    """`package` may name several, with spaces between them."""
    several = " " in package
    command = f"Install {'them' if several else 'it'} with: pip install {package}"
    if extra:
        command += f' (or, in a checkout of steadybench: pip install ".[{extra}]")'
    verb = "are" if several else "is"
    return Unsupported(f"{needed_by} needs {package.replace(' ', ', ')}, which {verb} not installed. {command}")

"""A figure that cannot be had."""

from steadybench.core.errors import SteadybenchError


class Unknown(Exception):
    """The message follows the word "because"."""


def because(error: BaseException) -> str:
    """Any failure as a short reason with no full stop."""
    text = " ".join(str(error).split()).rstrip(".")
    if isinstance(error, Unknown | SteadybenchError):
        return text
    return f"{type(error).__name__}: {text[:200]}".removesuffix(": ")

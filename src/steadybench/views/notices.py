"""Warnings and notes as lines. All that speaks of the machine's noise makes one line."""

from collections.abc import Iterable, Sequence

from steadybench.core.result import Notice
from steadybench.views.document import Line

NOTES = ("not_applicable", "inline", "rows_skipped", "hub_unreachable", "waits_at_tokens")
# Causes come before their symptoms, since the first that was seen gives the figures and the next step.
_NOISE = {
    "throttled": "a CPU quota",
    "busy": "other work on the cores",
    "unsteady": "a warm-up that never settled",
    "timing_drift": "times that drifted",
    "outliers": "a few very slow calls",
}
_MOST_LISTED = 12


def where(numbers: Sequence[int]) -> str:
    """The numbers of some points, to follow a line's tag."""
    more = f" and {len(numbers) - _MOST_LISTED} more" if len(numbers) > _MOST_LISTED else ""
    return f" (#{', '.join(map(str, numbers[:_MOST_LISTED]))}{more})" if numbers else ""


def _line(notices: list[tuple[Notice, int | None]]) -> Line:
    """Of notices of one kind, each with the number of its point."""
    seen = {notice["code"] for notice, _ in notices}
    codes = [code for code in _NOISE if code in seen] or list(seen)
    text, example = next((notice["message"], number) for notice, number in notices if notice["code"] == codes[0])
    numbers = list(dict.fromkeys(number for _, number in notices if number))
    if len(numbers) > 1 and codes != ["not_applicable"]:
        text = f"In #{example}: {text}"
    if len(codes) > 1:
        text = f"The machine was noisy: {', '.join(_NOISE[code] for code in codes)}. {text}"
    if codes[0] in NOTES:
        return Line(text, "cyan", f"note{where(numbers)}")
    return Line(text, "yellow", f"warning{where(numbers)} [{', '.join(codes)}]")


def _lines(notices: Iterable[tuple[Notice, int | None]]) -> list[Line]:
    kinds: dict[str, list[tuple[Notice, int | None]]] = {}
    for notice, number in notices:
        code = notice["code"]
        kind = "noise" if code in _NOISE else code if number and code != "not_applicable" else notice["message"]
        kinds.setdefault(kind, []).append((notice, number))
    return list(map(_line, kinds.values()))


def of_point(notices: Iterable[Notice]) -> list[Line]:
    return _lines((notice, None) for notice in notices)


def of_points(each: Iterable[Iterable[Notice]]) -> list[Line]:
    """A warning that several points have is given once, with their numbers."""
    return _lines((notice, number) for number, notices in enumerate(each, 1) for notice in notices)

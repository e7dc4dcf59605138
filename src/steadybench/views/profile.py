"""The costliest operators of a profiled call."""

from typing import Any

from steadybench.core.result import Result
from steadybench.views import units
from steadybench.views.document import Document, Line, Table

_BRIEF = 5


def profile_of(result: Result) -> dict[str, Any] | None:
    """The first rank's. Every rank has a trace of its own."""
    return next((rank["profile"] for trial in result.trials for rank in trial["ranks"] if "profile" in rank), None)


def operators(profile: dict[str, Any], most: int | None = None) -> Table:
    table = Table(["Operator", "Share", f"{'GPU' if profile['device'] == 'cuda' else 'CPU'} time", "Calls"], "lrrr")
    for found in profile["operators"][:most]:
        share, time = f"{found['seconds'] / profile['seconds']:.1%}", units.quantity(found["seconds"], "s")
        table.rows.append([found["name"], share, time, f"{found['calls']:,}"])
    return table


def trace_line(result: Result, profile: dict[str, Any]) -> Line:
    trace = result.path.with_name(profile["trace"]) if result.path else profile["trace"]
    return Line(f"Trace, for Perfetto or chrome://tracing: {trace}", "dim")


def describe(result: Result) -> Document:
    profile = profile_of(result)
    return [operators(profile, _BRIEF), trace_line(result, profile), Line()] if profile else []

"""What a result says of the rows of `scenario.inputs`."""

from collections.abc import Iterator
from typing import Any

from steadybench.core.result import Result
from steadybench.views import units
from steadybench.views.document import Line

_NOUNS = {"text": "text", "pair": "text pair", "chat": "chat", "image": "image", "audio": "clip"}


def _facts(about: dict[str, Any]) -> Iterator[str]:
    sampled = f", sampled from {about['available']:,}" if about["available"] > about["rows"] else ""
    yield units.counted(about["rows"], _NOUNS[about["kind"]]) + sampled + ", sorted" * (about["order"] == "sorted")
    if lengths := about.get("lengths"):
        unit = "tokens" if "tokens" in about else "seconds"
        total, low, middle, high = (
            f"{round(size, 1):,}".removesuffix(".0")
            for size in (about[unit], *map(lengths.get, ("min", "median", "max")))
        )
        yield f"{total} {unit} ({low} to {high} a row, median {middle})"
        yield f"{about['padding']:.0%} padding"
        if about["truncated"]:
            yield f"{about['truncated']:,} cut to {about['limit']:g}"


def about_inputs(result: Result) -> Iterator[Line]:
    effective = result.effective
    if not (about := effective.get("inputs")):
        return
    made = [f"{effective['generated_tokens']:,} tokens out"] if "generated_tokens" in effective else []
    yield Line(f"{result.config['scenario']['inputs']}: {' · '.join([*_facts(about), *made])}")
    for number, text in enumerate(about.get("examples", ()), 1):
        yield Line(f"Row {number}: {text!r}", "dim")

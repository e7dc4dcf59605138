"""Stored gates and tradeoffs, as the report shows them."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from steadybench.analysis.verdicts.verdict import SCHEMA_VERSION, Comparison, Verdict
from steadybench.core.errors import StoreError
from steadybench.core.metrics import definition
from steadybench.views import verdict as verdict_text
from steadybench.views.document import Line
from steadybench.views.html import markup


@dataclass
class Judgement:
    kind: str  # `Gate` or `Tradeoff`
    verdict: str  # or `tradeoff`, which has none
    headline: Line
    html: str
    intervals: list[dict[str, Any]] = field(default_factory=list)


def _intervals(found: Comparison, several: bool) -> Iterator[dict[str, Any]]:
    metric = definition(found.metric)
    for time, reading in found.readings.items():
        low, high = reading.interval or (None, None)
        if reading.change is not None and not verdict_text.in_bytes(found):
            yield {
                "metric": f"{metric.label}, {time}" if time else metric.label,
                "point": found.point if several else "",
                "change": reading.change,
                "low": low,
                "high": high,
                "limit": -found.threshold if metric.higher_is_better else found.threshold,
                "verdict": reading.verdict,
            }


def _require_known_format(data: dict[str, Any]) -> None:
    if (version := data["schema_version"]) > SCHEMA_VERSION:
        raise StoreError(f"it has format version {version} and this release reads {SCHEMA_VERSION}; upgrade")


def gate(data: dict[str, Any], path: Path) -> Judgement:
    _require_known_format(data)
    verdict = msgspec.convert(data, Verdict)
    is_gate = any("pairs" in point for point in data["points"])
    headline, *blocks = verdict_text.describe(verdict, "Pairs" if is_gate else "Trials", data["verdict"])
    assert isinstance(headline, Line)
    several = len({found.point for found in verdict.comparisons}) > 1
    intervals = [row for found in verdict.comparisons for row in _intervals(found, several)]
    html = markup.render("judgement.html", sides=blocks[:2], blocks=blocks[2:], chart=bool(intervals), path=str(path))
    return Judgement("Gate" if is_gate else "Comparison", data["verdict"], headline, html, intervals)


def tradeoff(data: dict[str, Any], path: Path) -> Judgement:
    from steadybench.views.tradeoff import describe

    _require_known_format(data)
    headline, *blocks = describe(data)
    assert isinstance(headline, Line)
    html = markup.render("judgement.html", sides=[], blocks=blocks, chart=False, path=str(path))
    return Judgement("Tradeoff", "tradeoff", headline, html)


def tally(judgements: list[Judgement]) -> str:
    """Such as `2 × pass, 1 × regression`."""
    words = Counter(found.verdict for found in judgements)
    return "Verdicts: " + ", ".join(f"{count} × {word}" for word, count in words.most_common())

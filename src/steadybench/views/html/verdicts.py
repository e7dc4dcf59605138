"""Stored gates and tradeoffs, as the report shows them."""

from collections import Counter
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, TypeVar

from steadybench.analysis.verdicts.verdict import SCHEMA_VERSION, Comparison, Difference, Failure, Remark, Verdict
from steadybench.core.errors import StoreError
from steadybench.core.metrics import definition
from steadybench.views import verdict as verdict_text
from steadybench.views.document import Line
from steadybench.views.html import markup

Record = TypeVar("Record", Comparison, Difference, Failure, Remark)


@dataclass
class Judgement:
    kind: str  # `Gate` or `Tradeoff`
    headline: Line
    html: str
    intervals: list[dict[str, Any]] = field(default_factory=list)


def _records(kind: type[Record], stored: list[dict[str, Any]]) -> list[Record]:
    return [kind(**{item.name: data[item.name] for item in fields(kind) if item.name in data}) for data in stored]


def _interval(found: Comparison, several: bool) -> dict[str, Any]:
    low, high = found.interval or (None, None)
    worse = -1 if definition(found.metric).higher_is_better else 1
    return {
        "metric": definition(found.metric).label,
        "point": found.point if several else "",
        "change": found.change,
        "low": low,
        "high": high,
        "limit": worse * found.threshold,
        "verdict": found.verdict,
    }


def _require_known_format(data: dict[str, Any]) -> None:
    if (version := data["schema_version"]) > SCHEMA_VERSION:
        raise StoreError(f"it has format version {version} and this release reads {SCHEMA_VERSION}; upgrade")


def gate(data: dict[str, Any], path: Path) -> Judgement:
    _require_known_format(data)
    verdict = Verdict(
        data["baseline"],
        data["candidate"],
        _records(Comparison, data["comparisons"]),
        _records(Failure, data["failures"]),
        _records(Difference, data["differences"]),
        _records(Remark, data["warnings"]),
        interrupted=data["interrupted"],
    )
    is_gate = any("pairs" in point for point in data["points"])
    headline, *blocks = verdict_text.describe(verdict, "Pairs" if is_gate else "Trials")
    assert isinstance(headline, Line)
    several = len({found.point for found in verdict.comparisons}) > 1
    intervals = [_interval(found, several) for found in verdict.comparisons if found.change is not None]
    html = markup.render("judgement.html", sides=blocks[:2], blocks=blocks[2:], chart=bool(intervals), path=str(path))
    return Judgement("Gate" if is_gate else "Comparison", headline, html, intervals)


def tradeoff(data: dict[str, Any], path: Path) -> Judgement:
    from steadybench.views.tradeoff import describe

    _require_known_format(data)
    headline, *blocks = describe(data)
    assert isinstance(headline, Line)
    html = markup.render("judgement.html", sides=[], blocks=blocks, chart=False, path=str(path))
    return Judgement("Tradeoff", headline, html)


def tally(judgements: list[Judgement]) -> str:
    """Such as `2 × pass, 1 × regression`. A verdict's headline starts with its word."""
    words = Counter(
        "tradeoff" if found.kind == "Tradeoff" else found.headline.text.partition(":")[0].lower()
        for found in judgements
    )
    return "Verdicts: " + ", ".join(f"{count} × {word}" for word, count in words.most_common())

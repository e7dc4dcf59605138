"""Stored files → the page. Each file is read once, and only a small entry for it stays in memory."""

import base64
import json
import zlib
from collections import Counter
from collections.abc import Sequence
from importlib import resources
from pathlib import Path
from typing import Any

from markupsafe import Markup

from steadybench.core import store
from steadybench.core.errors import StoreError
from steadybench.core.result import Result
from steadybench.core.version import __version__
from steadybench.views import units
from steadybench.views.html import markup, verdicts
from steadybench.views.html.answer import answer
from steadybench.views.html.detail import detail, surroundings
from steadybench.views.html.entries import Entry, Points
from steadybench.views.html.overview import Overview
from steadybench.views.sweep import footnotes

FILES = (store.RESULT, "verdict.json", "tradeoff.json")
_SCRIPTS = ("plot", "table", "scaling", "fronts", "efficiency", "point", "gate", "main")
_MARKS_IN_ALL, _FEWEST_MARKS, _MOST_MARKS = 150_000, 100, 2000  # of the charts of single points


def _asset(name: str) -> str:
    return (resources.files("steadybench.views.html") / "assets" / name).read_text(encoding="utf-8")


def _plotly() -> str:
    # plotly.offline.get_plotlyjs reads the same file, after imports that would take longer than a small report.
    return (resources.files("plotly") / "package_data" / "plotly.min.js").read_text(encoding="utf-8")


class Report:
    """A file that cannot be used is named in `unreadable`, and the others still show."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self.unreadable: list[str] = []
        self._entries: list[Entry] = []
        self._judgements: list[verdicts.Judgement] = []
        self._surroundings: dict[str, dict[str, list[Entry]]] = {}
        self._marks = min(_MOST_MARKS, max(_FEWEST_MARKS, _MARKS_IN_ALL // max(1, len(paths))))
        # The page's data is lines of JSON in one stream, where each point repeats most of the one before it.
        self._packer, self._packed = zlib.compressobj(), bytearray()
        for path in paths:
            try:
                with store.reading(path):
                    self._read(path)
            except StoreError as error:
                self.unreadable.append(str(error))

    def _pack(self, data: Any) -> None:
        self._packed += self._packer.compress(json.dumps(data, separators=(",", ":"), allow_nan=False).encode() + b"\n")

    def _read(self, path: Path) -> None:
        data = store.parsed(path)
        if path.name == "tradeoff.json":
            self._judgements.append(verdicts.tradeoff(data, path))
        elif path.name == "verdict.json" or "comparisons" in data:
            self._judgements.append(verdicts.gate(data, path))
        else:
            self._add(Result.from_dict(data, path))

    def _add(self, result: Result) -> None:
        entry, facts = Entry.of(result), surroundings(result)
        self._pack(detail(result, self._marks))
        self._entries.append(entry)
        for name, text in facts.items():
            self._surroundings.setdefault(name, {}).setdefault(text, []).append(entry)

    def _summary(self, points: Points) -> list[str]:
        rows, days = [entry.row for entry in points.all], sorted(entry.created_at[:10] for entry in points.all)
        models = {row.model for row in rows}
        failed = len(points.all) - len(points.ok)
        parts = [
            models.pop() if len(models) == 1 else units.counted(len(models), "model"),
            units.counted(len(rows), "point") + f", {failed:,} failed" * bool(failed),
            *list(self._surroundings.get("GPUs") or self._surroundings.get("CPU", {}))[:1],
            " to ".join(dict.fromkeys(days[:1] + days[-1:])),
        ]
        kinds = Counter(judgement.kind.lower() for judgement in self._judgements)
        return [*(parts if rows else ()), *(units.counted(count, kind) for kind, count in kinds.items())]

    def html(self, in_order: bool = False) -> bytes:
        """Call it once. `in_order` numbers the points as their paths were given."""
        if not (self._entries or self._judgements):
            raise StoreError("None of the files can be read, so no report was written.")
        points = Points(self._entries, in_order)
        overview, line_of = Overview(points), {id(entry): line for line, entry in enumerate(self._entries)}
        keys, views = overview.keys(), overview.views()
        self._pack(
            {
                "keys": keys,
                "scales": units.SCALES,
                "metrics": overview.metrics(),
                "columns": overview.columns,
                "views": views,
                "points": overview.points(),
                "lines": [line_of[id(entry)] for entry in points.all],
                "gates": [judgement.intervals for judgement in self._judgements],
            }
        )
        notes = footnotes([entry.row for entry in points.all])
        failures = [line for line in notes if "red" in line.style]
        return markup.render(
            "page.html",
            version=__version__,
            summary=self._summary(points),
            answer=answer(points) if points.all else None,
            tally=verdicts.tally(self._judgements),
            points=points,
            shares_scores=any(entry.scored not in (None, entry) for entry in points.all),
            keys=keys,
            views=views,
            judgements=self._judgements,
            failures=failures,
            warnings=notes[len(failures) :],
            unreadable=self.unreadable,
            surroundings=self._surroundings,
            data=Markup(base64.b64encode(self._packed + self._packer.flush()).decode()),
            style=Markup(_asset("page.css")),
            plotly=Markup(_plotly()),
            script=Markup("\n".join(_asset(f"{name}.js") for name in _SCRIPTS)),
        ).encode()

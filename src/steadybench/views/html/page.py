"""Stored files → the page. Only a small entry for each result stays in memory."""

import base64
import json
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import resources
from pathlib import Path
from typing import Any

from markupsafe import Markup

from steadybench.analysis.history.series import History
from steadybench.analysis.rows import number
from steadybench.core import store
from steadybench.core.errors import StoreError
from steadybench.core.result import Result
from steadybench.core.version import __version__
from steadybench.views import units
from steadybench.views.document import Line
from steadybench.views.html import TEMPLATES, findings, load, nights
from steadybench.views.html.answer import answer
from steadybench.views.html.detail import detail
from steadybench.views.html.entries import Entry, Points
from steadybench.views.html.findings import Finding, surroundings
from steadybench.views.html.overview import overview
from steadybench.views.html.runs import Runs
from steadybench.views.sweep import footnotes

FILES = (store.RESULT, *findings.FILES)
_SCRIPTS = ("page", "plot", "table", "scaling", "fronts", "bars", "series", "load", "point", "main")
_TEMPLATES = {name: TEMPLATES.get_template(name) for name in TEMPLATES.list_templates()}  # compiled with the import
_MARKS_IN_ALL, _FEWEST_MARKS, _MOST_MARKS = 150_000, 100, 2000  # of the charts of single points


def _asset(name: str) -> str:
    return (resources.files("steadybench.views.html") / "assets" / name).read_text(encoding="utf-8")


def _library() -> bytes:
    return (resources.files("chartkick") / "django/static/chartkick/Chart.bundle.js").read_bytes()


def _licences() -> list[str]:
    """Of all that the bundle holds. The MIT licence asks that they go with every copy."""
    files = sorted((resources.files("chartkick") / "licenses").iterdir(), key=lambda file: file.name)
    return [file.read_text(encoding="utf-8") for file in files if "chartkick" not in file.name]


def _line(data: Any) -> bytes:
    return json.dumps(data, separators=(",", ":"), allow_nan=False).encode() + b"\n"


class Report:
    """A file that cannot be used is named in `unreadable`, and the others still show."""

    def __init__(self, paths: Sequence[Path], history: History | None = None) -> None:
        """`history` is that of the results among the `paths`, and spares reading most of them."""
        self.unreadable: list[str] = []
        self._findings: list[Finding] = []
        self._entries: list[Entry] = []  # in the order of their lines
        self._surroundings: dict[str, dict[str, list[int]]] = {}
        # The page's data is lines of JSON in one stream, where each point repeats most of the one before it.
        self._packer, self._packed = zlib.compressobj(), bytearray()
        self._history = history if history and any(series.nights[2:] for series in history.series) else None
        older = nights.older(self._history) if self._history else set()
        paths = [path for path in paths if path not in older]
        bisections = {path.parent for path in paths if path.name == "bisection.json"}  # their gates are only steps
        whole = [path for path in paths if path.name == "bisection.json" or bisections.isdisjoint(path.parents)]
        stored: dict[Path, dict[str, Any]] = {}  # the findings
        entries = [entry for path in whole for entry in self._read(path, stored)]
        number([entry.row for entry in entries])
        numbers = {entry.path.parent: entry.number for entry in entries}
        for path, data in stored.items():
            with self._reading(path):
                self._findings.append(findings.finding(data, path, numbers))
        self._runs = Runs(entries)
        marks = min(_MOST_MARKS, max(_FEWEST_MARKS, _MARKS_IN_ALL // max(1, len(self._runs.shown))))
        for entry in sorted(self._runs.shown, key=lambda entry: entry.number):
            self._draw(entry, marks)

    @contextmanager
    def _reading(self, path: Path) -> Iterator[None]:
        try:
            with store.reading(path):
                yield
        except StoreError as error:
            self.unreadable.append(str(error))

    def _read(self, path: Path, stored: dict[Path, dict[str, Any]]) -> Iterator[Entry]:
        with self._reading(path):
            if findings.is_finding(data := store.parsed(path), path):
                stored[path] = data
            else:
                yield Entry.of(Result.from_dict(data, path))

    def _draw(self, entry: Entry, marks: int) -> None:
        path = entry.path
        with self._reading(path):
            result = Result.from_dict(store.parsed(path), path)
            facts = surroundings(result.environment)
            self._packed += self._packer.compress(_line(detail(result, marks)))
            self._entries.append(entry)
            for name, text in facts.items():
                self._surroundings.setdefault(name, {}).setdefault(text, []).append(entry.number)

    def _summary(self, points: Points) -> list[str]:
        models = list(
            dict.fromkeys([*(e.row.model for e in points.all), *(m for f in self._findings for m in f.models)])
        )
        days = sorted(filter(None, [*(entry.created_at for entry in points.all), *(f.time for f in self._findings)]))
        days = sorted([*days, *(series.nights[0].time for series in (self._history or History()).series)])
        lost = {"failed": len(points.all) - len(points.ok) - len(points.refused), "refused": len(points.refused)}
        kinds = Counter(finding.kind.lower() for finding in self._findings)
        parts = [
            " and ".join(models) if len(models) <= 2 else units.counted(len(models), "model"),
            ", ".join([units.counted(len(points.all), "point"), *(f"{n:,} {how}" for how, n in lost.items() if n)])
            * bool(points.all),
            *(units.counted(count, kind) for kind, count in kinds.items()),
            *list(self._surroundings.get("GPUs") or self._surroundings.get("CPU", {}))[:1],
            " to ".join(dict.fromkeys(day[:10] for day in days[:1] + days[-1:])),
        ]
        return list(filter(None, parts))

    def html(self) -> bytes:
        """Call it once."""
        if not (self._entries or self._findings):
            raise StoreError("None of the files can be read, so no report was written.")
        points, found = Points(self._entries), sorted(self._findings, key=lambda finding: finding.time, reverse=True)
        for finding in found:
            for name, text in surroundings(finding.environment).items():
                self._surroundings.setdefault(name, {}).setdefault(text, [])
        # A study knows more than its points do, and with no points the newest finding is all the answer there is.
        study = found[0].kind if len(found) == 1 and found[0].kind in ("Tune", "Tradeoff") else ""
        has_lead = bool(study) or not points.all
        is_long = bool(self._history and nights.is_the_question(self._history))  # it knows more than two runs do
        if not is_long and (runs := self._runs.finding(points)):
            found.insert(0 if self._runs.are_the_question else len(found), runs)
            has_lead |= self._runs.are_the_question
        if self._history:
            found.insert(0 if is_long else len(found), nights.finding(self._history))
            has_lead |= is_long
        said = (load.answer(points) or answer(points)) if points.all and not study else None
        lead = found.pop(0) if has_lead else None
        data, notes = overview(points, is_ranked=not study), footnotes([entry.row for entry in points.all])
        data["series"] = nights.drawn(self._history) if self._history else []
        data["load"] = load.drawn(points, lead.capacity if lead else None)
        if lead and lead.capacity and data["load"]:
            lead.charts, data["views"]["scaling"] = "load", []  # a search's loads are no grid
        packed = self._packed + self._packer.compress(_line(data)) + self._packer.flush()
        page = _TEMPLATES["page.html"].render(
            version=__version__,
            summary=self._summary(points),
            headline=lead.headline if lead else Line(said.headline if said else ""),
            lead=lead,
            study=study,
            answer=said,
            findings=found,
            points=points,
            shares_scores=any(entry.scored not in (None, entry) for entry in points.all),
            views=data["views"],
            has_load=bool(data["load"]),
            ranking=data["ranking"],
            failures=[line for line in notes if "red" in line.style],
            warnings=[line for line in notes if "red" not in line.style],
            unreadable=self.unreadable,
            surroundings=self._surroundings,
            data=base64.b64encode(packed).decode(),
            library=base64.b64encode(zlib.compress(_library() if points.all else b"")).decode(),
            licences=_licences() if points.all else [],
            style=Markup(_asset("page.css")),
            script=Markup("\n".join(_asset(f"{name}.js") for name in _SCRIPTS)),
        )
        return page.encode()

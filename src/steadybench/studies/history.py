"""Reads stored results into series, and finds their changes. Of most files only the figures at the top are read."""

import json
import mmap
import re
import shlex
from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, datetime
from functools import lru_cache
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import msgspec

from steadybench.analysis.history import causes, steps
from steadybench.analysis.history.series import Change, History, Night, Series
from steadybench.analysis.rows import grouped
from steadybench.analysis.verdicts.contrast import heeded
from steadybench.analysis.verdicts.criteria import Criteria
from steadybench.config.experiment import role_of
from steadybench.config.schema import Role
from steadybench.core import redact, store
from steadybench.core.errors import StoreError
from steadybench.core.metrics import definition, is_score
from steadybench.core.result import SCHEMA_VERSION, Commit, Cpu, Gpu, Memory, Metric, Result
from steadybench.system import environment

FILES = (store.RESULT, "result.*.json")  # a night that writes where the last one did replaces its results
THRESHOLD = 0.01
_SAMPLES = b',\n "trials": ['  # the last field, and nearly all of a file
_END = b"]\n}"
_STARTED = re.compile(rb'"started_at":\s*"([^"]+)"')  # of a trial


class _Environment(msgspec.Struct):
    cpu: Cpu = {}
    memory: Memory = {}
    gpus: list[Gpu] = []
    git: Commit | None = None


class _Head(msgspec.Struct):
    schema_version: int
    status: str
    created_at: datetime
    point: str = ""
    settings: msgspec.Raw = msgspec.Raw(b"{}")
    environment: _Environment = msgspec.field(default_factory=_Environment)
    metrics: dict[str, Metric] = {}


class _Read(NamedTuple):
    night: Night
    point: str
    status: str
    settings: dict[str, Any]
    machine: str | None  # None for a failure, which does not know where it would have run
    figures: dict[str, tuple[float, str]]


def moment(time: datetime) -> str:
    """Text that sorts by time. One without a zone is in UTC."""
    return time.replace(tzinfo=time.tzinfo or UTC).astimezone(UTC).isoformat(timespec="milliseconds")


@lru_cache(maxsize=1024)
def _settings(text: bytes) -> dict[str, Any]:
    """The first release left some secrets in them."""
    kept = {key: value for key, value in json.loads(text).items() if not redact.is_secret(key.split(".")[-1], value)}
    return dict(redact.redacted(kept))


def _machine(found: _Environment) -> str:
    """A new driver is a change in the environment, and not another machine."""
    parts = environment.hardware(msgspec.structs.asdict(found))
    (model, architecture, features, cores), gpus = parts["cpu"], parts["gpus"]
    words = [f"{model} ({' '.join([str(architecture), *(features or ())])})", f"{cores or 0:g} cores"]
    return ", ".join([*words, f"{parts['memory']} GiB", *(f"{name} {(size or 0) >> 30} GiB" for name, size, _ in gpus)])


def _read(path: Path, criteria: Criteria) -> _Read:
    with store.reading(path):
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as whole:
            end = whole.find(_SAMPLES) if whole[-8:].rstrip().endswith(_END) else 0
            text = whole[:end] + b"}" if end > 0 else whole[:]
            starts = _STARTED.findall(whole) if b'"launcher.git_ref"' in text else []
        try:
            head = msgspec.json.decode(text, type=_Head)
            assert head.schema_version <= SCHEMA_VERSION
        except (msgspec.DecodeError, AssertionError):  # the full reader takes more forms, and says what is wrong
            head = msgspec.json.decode(json.dumps(Result.from_dict(store.parsed(path)).to_dict()), type=_Head)
        names = list(criteria.named) or [*criteria.chosen([head.metrics], ()), *filter(is_score, head.metrics)]
        found = ((name, head.metrics[name]) for name in names if name in head.metrics)
        figures = {name: (metric["value"], metric["unit"]) for name, metric in found if metric["value"] is not None}
        git, machine = head.environment.git, _machine(head.environment) if head.status == "ok" else None
        # A sweep starts its points in order, and with several trials ends them in none. That of commits must hold.
        time = datetime.fromisoformat(starts[0].decode()) if starts[1:] else head.created_at
        night = Night(moment(time), str(path), git["commit"] if git else None)
        return _Read(night, head.point, head.status, _settings(bytes(head.settings)), machine, figures)


def _is_swept(values: list[str]) -> bool:
    """Whether they take turns, as the points of a nightly sweep do, and do not just replace each other."""
    switches = sum(old != new for old, new in pairwise(values))
    return switches > 2 * (len(set(values)) - 1)


def _points(results: list[_Read], ignored: Sequence[str]) -> list[tuple[dict[str, Any], list[_Read]]]:
    """Each point's settings and its results. How long and with what it was measured may change along the way."""
    keys = heeded((key for result in results for key in result.settings), ignored)
    own = [key for key in keys if role_of(key) is Role.IDENTITY]

    def by(chosen: list[str], results: list[_Read]) -> Iterable[list[_Read]]:
        return grouped((repr([*map(result.settings.get, chosen)]), result) for result in results).values()

    points = []
    for alike in by(own, results):
        swept = [key for key in keys if key not in own and _is_swept([repr(r.settings.get(key)) for r in alike])]
        for point in by(swept, alike):
            points.append(({key: value for key, value in point[0].settings.items() if key in own + swept}, point))
    return points


def _series(history: History, results: list[_Read], ignored: Sequence[str]) -> Iterator[Series]:
    points = _points(results, ignored)
    keys = dict.fromkeys(key for settings, _ in points for key in settings)
    varying = [key for key in keys if any(settings.get(key) != points[0][0].get(key) for settings, _ in points)]
    several = len({result.machine for result in results} - {None}) > 1
    for settings, point in points:
        model = settings.get("model.name_or_path") or settings.get("model.factory") or point[-1].point
        label = " ".join(f"{key}={settings[key]}" for key in varying if key in settings)
        label = label or ("the defaults" if varying else str(model))
        measured = [result for result in point if result.machine]
        if not point[-1].machine and (measured or point[-1].status != "unsupported"):
            since = f"not run since {measured[-1].night.time[:10]}" if measured else "never run"
            history.failing.append(f"{label} has {since}. See bench show {shlex.quote(point[-1].night.path)}")
        for machine, nights in grouped((result.machine, result) for result in measured).items():
            for name, found in grouped((name, result) for result in nights for name in result.figures).items():
                values, unit = [result.figures[name][0] for result in found], found[-1].figures[name][1]
                named = label + f" on {machine}" * several
                yield Series(found[-1].point, named, name, unit, [result.night for result in found], values)


def _changes(series: Series, damaged: dict[str, str]) -> Iterator[Change]:
    """The results beside each are read whole. One that cannot be goes into `damaged`, with the reason."""
    nights, values = series.nights, series.values
    for old, new in pairwise(series.levels):
        last, first = nights[new.start - 1], nights[new.start]
        yield (
            change := Change(
                **{name: vars(series)[name] for name in ("point", "label", "metric", "unit")},
                change=new.value / old.value - 1 if old.value else None,
                worse=(new.value > old.value) != definition(series.metric).higher_is_better,
                before=old.value,
                after=new.value,
                nights=new.stop - new.start,
                date=first.time,
                first=first.path,
                last=last.path,
                commit_before=last.commit,
                commit_after=first.commit,
            )
        )
        # A night that noise has put between the levels may belong to either, so a bisection starts beyond it.
        places = [(value - old.value) / (new.value - old.value) for value in values]
        good = next((n for n in reversed(range(old.start, old.stop)) if places[n] < 0.25), old.start)
        bad = next((n for n in range(new.start, new.stop) if places[n] > 0.75), new.stop - 1)
        sides: list[Result] = []
        for night in (last, first):
            try:
                sides.append(store.read(Path(night.path)))
            except StoreError as error:
                damaged[night.path] = str(error)
        if len(sides) == 2:
            change.differences = causes.differences(*sides)
            change.confirm = list(causes.checks(change, sides[0], sides[1], (nights[good].commit, nights[bad].commit)))


def history(paths: Iterable[Path], criteria: Criteria | None = None, ignored: Sequence[str] = ()) -> History:
    """`paths` are result files, as `store.find(places, FILES)` gives them."""
    criteria, results, damaged = criteria or Criteria(THRESHOLD), {}, dict[str, str]()
    for path in paths:
        try:
            result = _read(path, criteria)
            results[result.night.time, result.point, *result.figures.values()] = result  # a copy is no other night
        except StoreError as error:
            damaged[str(path)] = str(error)
    while True:  # again without a result that turns out to be damaged beyond its figures
        ordered = sorted((r for r in results.values() if r.night.path not in damaged), key=lambda r: r.night[:2])
        found = History(unreadable=list(damaged.values()), results=sum(bool(result.figures) for result in ordered))
        found.series = list(_series(found, ordered, ignored))
        for series in found.series:
            scale = median(series.values) if series.metric in criteria.points else 1  # those are not a share of it
            steps.divide(series, criteria.threshold_of(series.metric) / (scale or 1), len(found.series))
            found.changes += _changes(series, damaged)
        if len(damaged) == len(found.unreadable):
            found.changes.sort(key=lambda change: change.date, reverse=True)
            return found

"""The Python API. It does what the command does, and needs no `if __name__ == "__main__"` guard."""

import os
import sys
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from steadybench.analysis import query, tuned
from steadybench.analysis.verdicts import verdict
from steadybench.analysis.verdicts.criteria import Criteria
from steadybench.cli import gate as gating
from steadybench.cli import tune as tuning
from steadybench.cli.execute import Execution
from steadybench.compose.composer import Composer
from steadybench.compose.grid import Grid
from steadybench.compose.overrides import written
from steadybench.core import redact, store
from steadybench.core.errors import EXIT_OK, ConfigError, SteadybenchError, StoreError
from steadybench.core.result import Result
from steadybench.studies import compare as comparing
from steadybench.studies.bench import Observer
from steadybench.studies.gate import Limits
from steadybench.studies.tune.goal import Goal
from steadybench.views import document
from steadybench.views.progress import Display
from steadybench.views.verdict import describe

PathLike = str | os.PathLike[str]
Overrides = Mapping[str, Any] | Sequence[str]
Amounts = Mapping[str, float | str] | Sequence[str]  # by metric: {"generate.itl": "10%"} or ["generate.itl=10%"]

_COMPOSING = threading.Lock()  # Hydra keeps its state in globals


@contextmanager
def _without_secrets() -> Iterator[None]:
    try:
        yield
    except SteadybenchError as error:
        error.args = (redact.scrub(str(error)),)
        raise


def _lines(given: Overrides, spelled: Callable[[Any], str] = written) -> list[str]:
    if isinstance(given, Mapping):
        return [f"{key}={spelled(value)}" for key, value in given.items()]
    return [given] if isinstance(given, str) else list(given)


def _composer(config: PathLike | None, config_dir: PathLike | None) -> Composer:
    return Composer(os.fspath(config) if config else None, [os.fspath(config_dir)] if config_dir else [])


def _grid(config: PathLike | None, overrides: Overrides, config_dir: PathLike | None, multirun: bool) -> Grid:
    return Grid(_composer(config, config_dir), _lines(overrides), multirun)


def _results(grid: Grid) -> list[Result]:
    execution = Execution(grid)
    execution.run()
    return [store.read(path) for path in execution.results]


def run(config: PathLike | None = None, overrides: Overrides = (), *, config_dir: PathLike | None = None) -> Result:
    """Measure one point, store its result and return it.

    `config` is a config's name or a YAML file. `overrides` are `key=value` strings, or a map from keys to values.
    A refused config raises ConfigError. A point that fails is a result too: check `Result.ok`.
    """
    with _without_secrets():
        grid = _grid(config, overrides, config_dir, multirun=False)
        if len(grid) > 1:
            raise ConfigError(f"This config is a sweep of {len(grid)} points. Use steadybench.sweep for it.")
        return _results(grid)[0]


def sweep(
    config: PathLike | None = None, overrides: Overrides = (), *, config_dir: PathLike | None = None
) -> list[Result]:
    """Like `run`, for `bench -m`: an override string may be a sweep, such as `"backend.torch_dtype=fp32,bf16"`."""
    with _without_secrets():
        return _results(_grid(config, overrides, config_dir, multirun=True))


class _Answer:
    _report: document.Document
    exit_code: Any

    @property
    def ok(self) -> bool:
        return bool(self.exit_code == EXIT_OK)

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        return redact.scrub(document.plain(self._report))

    def markdown(self) -> str:
        return redact.scrub(document.markdown(self._report))

    _repr_markdown_ = markdown  # for notebooks


class Verdict(_Answer, verdict.Verdict):
    """What `--json` writes, as attributes. It is true only for a pass, and it prints as the command's table."""

    def __init__(self, found: verdict.Verdict, counted: str) -> None:
        vars(self).update(vars(found))
        self._report = describe(found, counted)


def _criteria(threshold: float | str, *amounts: Amounts) -> Criteria:
    return Criteria.parse(str(threshold), *(_lines(given, str) for given in amounts))


def gate(
    config: PathLike | None = None,
    overrides: Overrides = (),
    *,
    baseline: Overrides | None = None,
    candidate: Overrides | None = None,
    threshold: float | str = "5%",
    metrics: Amounts = (),
    floors: Amounts = (),
    ceilings: Amounts = (),
    budget: float = Limits.budget,
    hang_after: float = Limits.hang_after,
    alternate: bool = False,
    multirun: bool = False,
    config_dir: PathLike | None = None,
    verbose: bool = False,
) -> Verdict:
    """`bench gate`: measure a candidate against a baseline, in turns. `overrides` apply to both.

    A refused config raises ConfigError. A regression, and a side that fails, are verdicts: check `Verdict.ok`.
    It prints nothing unless `verbose`, and may be called from any thread.
    """
    if baseline is None and candidate is None:
        raise ConfigError("Say how the sides differ, with baseline={KEY: VALUE}, candidate={KEY: VALUE} or both.")
    sides = {
        side: gating.split(side, given) if isinstance(given, str) else _lines(given or ())
        for side, given in zip(verdict.SIDES, (baseline, candidate), strict=True)
    }
    with _without_secrets():
        criteria, limits = _criteria(threshold, metrics, floors, ceilings), Limits(budget, hang_after, alternate)
        with _COMPOSING:
            shared = _grid(config, overrides, config_dir, multirun)
            study, notes = gating.prepared(shared, sides, criteria, limits), shared.notes
        report = gating.measure(study, notes, Display(sys.stderr, bars=False) if verbose else Observer())
    if verbose:
        document.show(report, sys.stdout)
    if study.verdict.interrupted:
        raise KeyboardInterrupt(f"What the gate had found is in {study.folder}.")
    return Verdict(study.verdict, "Pairs")


class Tuning(_Answer, tuned.Tuning):
    """What `bench tune --json` writes, as attributes. It is true for a winner or a tie, and it prints as the table."""

    def __init__(self, found: tuned.Tuning, report: document.Document) -> None:
        vars(self).update(vars(found))
        self._report = report


def tune(
    config: PathLike | None = None,
    overrides: Overrides = (),
    *,
    minimize: str | None = None,
    maximize: str | None = None,
    where: Sequence[str] = (),
    threshold: float | str = "5%",
    budget: float | None = None,
    screen: int | None = None,
    hang_after: float = Limits.hang_after,
    config_dir: PathLike | None = None,
    verbose: bool = False,
) -> Tuning:
    """`bench tune`: find the best point of the sweeps in `overrides`, which are as for `sweep`, and confirm it.

    A refused config raises ConfigError. It prints nothing unless `verbose`, and may be called from any thread.
    """
    with _without_secrets():
        goal = Goal.parse(minimize, maximize, _lines(where), str(threshold))
        with _COMPOSING:  # a sampled space composes its points as it goes
            study, notes = tuning.prepared(
                _composer(config, config_dir), _lines(overrides), goal, budget, screen, hang_after
            )
            report = tuning.measure(study, notes, Display(sys.stderr, bars=False) if verbose else Observer())
    if verbose:
        document.show(report, sys.stdout)
    if study.answer.interrupted:
        raise KeyboardInterrupt(f"What the tune had found is in {study.first.folder}.")
    return Tuning(study.answer, report)


def compare(
    baseline: PathLike,
    candidate: PathLike,
    *,
    threshold: float | str = "5%",
    metrics: Amounts = (),
    floors: Amounts = (),
    ceilings: Amounts = (),
    ignore: Sequence[str] = (),
) -> Verdict:
    """`bench compare`: judge the results stored in one output folder or file against those in another."""
    old, new = Path(baseline).expanduser(), Path(candidate).expanduser()
    with _without_secrets():
        criteria = _criteria(threshold, metrics, floors, ceilings)
        return Verdict(comparing.compare(old, new, criteria, _lines(ignore)), "Trials")


def _files(places: Sequence[PathLike]) -> list[Path]:
    return store.find(Path(place).expanduser() for place in places)


def load(*places: PathLike) -> list[Result]:
    """The results stored in these output folders or files. A damaged one raises StoreError."""
    return [store.read(path) for path in _files(places)]


def records(*places: PathLike) -> list[dict[str, Any]]:
    """One flat map for each stored result, as `pandas.DataFrame` takes them. A damaged one is named in a warning."""
    found = []
    for path in _files(places):
        try:
            found.append(query.record(store.read(path)))
        except StoreError as error:
            warnings.warn(f"{error} It is left out.", stacklevel=2)
    return found

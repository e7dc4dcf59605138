"""The Python API. It does what the command does, and needs no `if __name__ == "__main__"` guard."""

import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from steadybench.analysis import query
from steadybench.cli.execute import Execution
from steadybench.compose.composer import Composer
from steadybench.compose.grid import Grid
from steadybench.compose.overrides import written
from steadybench.core import redact, store
from steadybench.core.errors import ConfigError, SteadybenchError, StoreError
from steadybench.core.result import Result

PathLike = str | os.PathLike[str]
Overrides = Mapping[str, Any] | Sequence[str]


@contextmanager
def _without_secrets() -> Iterator[None]:
    try:
        yield
    except SteadybenchError as error:
        error.args = (redact.scrub(str(error)),)
        raise


def _grid(config: PathLike | None, overrides: Overrides, config_dir: PathLike | None, multirun: bool) -> Grid:
    if isinstance(overrides, Mapping):
        overrides = [f"{key}={written(value)}" for key, value in overrides.items()]
    lines = [overrides] if isinstance(overrides, str) else overrides
    composer = Composer(os.fspath(config) if config else None, [os.fspath(config_dir)] if config_dir else [])
    return Grid(composer, lines, multirun)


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

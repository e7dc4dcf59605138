"""The points of a command line: one, or the product of its sweeps. A point is built only when it is asked for."""

import math
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from hydra.core.override_parser.types import Override
from hydra.types import RunMode

from steadybench.compose import overrides
from steadybench.compose.composer import Composer
from steadybench.compose.yaml_file import placed
from steadybench.config import optimum_benchmark
from steadybench.core import redact
from steadybench.core.errors import ConfigError
from steadybench.launchers.slurm import Queue
from steadybench.studies.points import Point

MOST_POINTS = 10_000
_SUBMITIT = "hydra_plugins.hydra_submitit_launcher."  # it gives the keys, and none of its code runs


class Grid(Sequence[Point]):
    """In Hydra's order: the last sweep varies fastest, and the command line wins over `hydra.sweeper.params`."""

    def __init__(self, composer: Composer, lines: Sequence[str], multirun: bool = False) -> None:
        self.composer = composer
        sweeps = [line for line in lines if composer.parse(line).is_sweep_override()]
        self.base = composer.base([line for line in lines if line not in sweeps])
        self._typed = ["bench", *["-m"] * multirun, *composer.flags, *lines]
        self.sweeping = multirun or self.base.hydra["mode"] == RunMode.MULTIRUN
        if not str(self.base.hydra["sweeper"].get("_target_")).endswith(".BasicSweeper"):
            raise ConfigError(
                "Only Hydra's basic sweeper is supported, since every point is checked before the first runs."
            )
        if sweeps and not self.sweeping:
            raise ConfigError(
                f"{redact.scrub_override(sweeps[0])} gives several values. Add -m to sweep over them, "
                "or write a list as [a,b] and text with a comma in quotes."
            )
        params = (self.base.hydra["sweeper"].get("params") or {}) if self.sweeping else {}
        self._swept_in_file = params.keys() - {composer.parse(line).key_or_group for line in lines}
        for key, value in params.items():
            with placed(lambda _: self._place_of(key)):  # noqa: B023
                composer.parse(f"{key}={value}")
        self._axes = self._expand([*(f"{key}={value}" for key, value in params.items()), *lines])

    @property
    def command(self) -> list[str]:
        return list(map(redact.scrub_override, self._typed))

    @property
    def notes(self) -> list[str]:
        notes = self.base.notes(self.sweeping)
        if self.composer.search.in_peer_style:
            notes += optimum_benchmark.other_defaults(self.composer.given(self.lines(0)))
        return [f"note: {note}" for note in notes]

    def _place_of(self, key: str) -> str | None:
        return self.base.place_of(f"hydra.sweeper.params.{key}") if key in self._swept_in_file else None

    def _expand(self, lines: Sequence[str]) -> list[list[str]]:
        kept: list[Override] = []
        for new in map(self.composer.parse, lines):
            kept = [*(old for old in kept if not self._replaces(new, old)), new]
        sweeps = [override for override in kept if override.is_sweep_override()]
        if hydra_key := next((override for override in sweeps if override.is_hydra_override()), None):
            raise ConfigError(f"{hydra_key.input_line}: Hydra's own settings cannot be swept. Give one value.")
        size = math.prod(overrides.sweep_size(override, MOST_POINTS) for override in sweeps)
        if size > MOST_POINTS:
            raise ConfigError(
                f"This grid has {size:,} points, and the limit is {MOST_POINTS:,}. Use fewer values, or split it into "
                "several sweeps with the same output_dir."
            )
        if not size:
            raise ConfigError("The sweep has no points. Check that its ranges are not empty.")
        return [overrides.swept(o) if o.is_sweep_override() else [str(o.input_line)] for o in kept]

    def _replaces(self, new: Override, old: Override) -> bool:
        """A map is merged into what stands before it, so it replaces nothing and is never dropped."""
        if any(not o.is_sweep_override() and isinstance(o.value(), dict) for o in (new, old)):
            return False
        return (new.key_or_group, new.package, new.is_delete()) == (old.key_or_group, old.package, old.is_delete())

    def __len__(self) -> int:
        return math.prod(map(len, self._axes))

    def lines(self, position: int) -> list[str]:
        """The overrides of one point."""
        if not 0 <= position < len(self):
            raise IndexError(position)
        chosen = []
        for axis in reversed(self._axes):
            position, index = divmod(position, len(axis))
            chosen.append(axis[index])
        return chosen[::-1]

    def filled_in(self, position: int, name: str, keys: dict[str, Any]) -> dict[str, Any]:
        """Some of Hydra's own keys as one point sees them. `name` is what an error calls them."""
        lines = self.lines(position)
        data = self.composer.job(lines, self.sweeping, position) | {name: keys}
        return dict(self.composer.base(lines).resolved(data, list(map(self.composer.parse, lines)), position)[name])

    def __getitem__(self, position: int) -> Point:  # type: ignore[override]
        lines = self.lines(position)
        with placed(self._place_of):
            experiment = self.composer.experiment(lines, self.sweeping, position)
        shown = [redact.scrub_override(line) for line in lines]
        label = " ".join(line for line, axis in zip(shown, self._axes, strict=True) if len(axis) > 1)
        own = [
            line for line in shown if not line.lstrip("+").startswith(("hydra/launcher", "hydra.launcher", "resume="))
        ]
        return Point(experiment, ["bench", *self.composer.flags, *own], label)


def queue_of(grid: Grid) -> Queue | None:
    """What `hydra/launcher` asks for. None for Hydra's basic launcher, which means this machine's own runner."""
    target = str(grid.base.hydra["launcher"].get("_target_"))
    if target.endswith(".BasicLauncher") or grid.base.launcher_ignored:
        return None
    if not target.startswith(_SUBMITIT):
        raise ConfigError(f"{target} is not supported. Valid hydra/launcher: basic, submitit_slurm, submitit_local.")
    if not grid.sweeping:
        raise ConfigError("Hydra uses hydra/launcher only in a sweep. Add -m, even for one point.")
    _launcher_keys(grid, 0, Path())  # a wrong `${…}` is refused before anything is written
    return Queue(target.endswith("LocalLauncher"), partial(_launcher_keys, grid))


def _launcher_keys(grid: Grid, position: int, folder: Path) -> dict[str, Any]:
    """`hydra.launcher` as one point sees it."""
    launcher = grid.composer.base(grid.lines(position)).hydra["launcher"]
    keys = {key: value for key, value in launcher.items() if key != "_target_"}
    keys["submitit_folder"] = keys["submitit_folder"].replace("${hydra.sweep.dir}", str(folder))
    return grid.filled_in(position, "hydra/launcher", keys)

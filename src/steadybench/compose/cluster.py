"""What `hydra/launcher` asks for. Hydra's submitit plug-in gives the keys, and none of its code runs."""

from functools import partial
from pathlib import Path
from typing import Any

from steadybench.compose.grid import Grid
from steadybench.core.errors import ConfigError
from steadybench.launchers.slurm import Queue

_PLUGIN = "hydra_plugins.hydra_submitit_launcher."


def queue_of(grid: Grid) -> Queue | None:
    """None for Hydra's basic launcher, which means this machine's own runner."""
    target = str(grid.base.hydra["launcher"].get("_target_"))
    if target.endswith(".BasicLauncher") or grid.base.launcher_ignored:
        return None
    if not target.startswith(_PLUGIN):
        raise ConfigError(f"{target} is not supported. Valid hydra/launcher: basic, submitit_slurm, submitit_local.")
    if not grid.sweeping:
        raise ConfigError("Hydra uses hydra/launcher only in a sweep. Add -m, even for one point.")
    _keys(grid, 0, Path())  # a wrong `${…}` is refused before anything is written
    return Queue(target.endswith("LocalLauncher"), partial(_keys, grid))


def _keys(grid: Grid, position: int, folder: Path) -> dict[str, Any]:
    """`hydra.launcher` as one point sees it."""
    launcher = grid.composer.base(grid.lines(position)).hydra["launcher"]
    keys = {key: value for key, value in launcher.items() if key != "_target_"}
    keys["submitit_folder"] = keys["submitit_folder"].replace("${hydra.sweep.dir}", str(folder))
    return grid.filled_in(position, "hydra/launcher", keys)

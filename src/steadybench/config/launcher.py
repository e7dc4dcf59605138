"""Where and how a point's process is started."""

import os
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from steadybench.config.schema import Group, option
from steadybench.config.values import one_of, positive
from steadybench.errors import Unsupported
from steadybench.result import Notice

if TYPE_CHECKING:
    from steadybench.config.experiment import Experiment


def _interpreter(value: str) -> str:
    path = os.path.expanduser(value)
    found = shutil.which(os.path.join(path, "bin", "python") if os.path.isdir(path) else path)
    if not found:
        raise ValueError("No such program can be run. Give the path of a Python interpreter or a virtual environment.")
    # A virtual environment is recognised by the link's own path, so the link must not be followed.
    return os.path.abspath(found)


def _variables(env: dict[str, Any]) -> dict[str, str | None]:
    for name, value in env.items():
        if isinstance(value, dict | list) or not name or "=" in name:
            raise ValueError(f"{name} must be a variable's name with one text or number as its value.")
    return {
        name: None if value is None else str(value).lower() if isinstance(value, bool) else str(value)
        for name, value in env.items()
    }


@dataclass(kw_only=True)
class LauncherConfig(Group):
    prefix: ClassVar[str] = "launcher."
    implementation: ClassVar[str]  # the dotted path of its launcher class

    @property
    def waits_for_device(self) -> bool:
        """Whether a trial waits until no other point in its output folder is using its device."""
        return True


@dataclass(kw_only=True)
class ProcessConfig(LauncherConfig):
    """Runs each trial in a fresh process."""

    implementation: ClassVar[str] = "steadybench.launchers.process.ProcessLauncher"

    _target_: str = "steadybench.config.launcher.ProcessConfig"
    name: str = "process"

    start_method: str = option(
        "auto",
        "`spawn` starts a new interpreter for each trial. `forkserver` (or `fork`) forks each from a server that has "
        "done the imports. `auto` uses the server when a run needs several processes and forking is safe.",
        lambda value: one_of("auto", "spawn", "forkserver")("forkserver" if value == "fork" else value),
    )
    timeout: float | None = option(None, "Seconds that a trial may take, from the start of its process.", positive)
    python: str | None = option(
        None, "Another environment's interpreter, or its folder. It need not have steadybench.", _interpreter
    )
    env: dict[str, Any] = option(dict, "Environment variables for the worker. `null` removes one.", _variables)
    share_device: bool = option(
        False, "Let this point run while another point of the same output folder is using its device."
    )

    @property
    def waits_for_device(self) -> bool:
        return not self.share_device


@dataclass(kw_only=True)
class InlineConfig(LauncherConfig):
    """Runs in the calling process, for a debugger."""

    implementation: ClassVar[str] = "steadybench.launchers.inline.InlineLauncher"

    _target_: str = "steadybench.config.launcher.InlineConfig"
    name: str = "inline"

    def resolve_with(self, experiment: "Experiment") -> Iterator[Notice]:
        if experiment.scenario.trials > 1:
            raise Unsupported(
                f"scenario.trials={experiment.scenario.trials} needs a fresh process for each trial, "
                "which launcher=inline cannot give. Use launcher=process."
            )
        yield {
            "code": "inline",
            "message": "This ran in the calling process, whose memory and state are in the figures. "
            "Use launcher=process for figures to keep.",
        }

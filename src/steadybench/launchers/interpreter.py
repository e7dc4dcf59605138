"""Starting a Python interpreter for a worker or a fork server."""

import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from steadybench.config.backend import BackendConfig
from steadybench.config.experiment import Experiment
from steadybench.config.launcher import ProcessConfig
from steadybench.errors import PointFailure
from steadybench.system import gpus

BOOT = Path(__file__).with_name("boot.py")


def device_variables(backend: BackendConfig, env: Mapping[str, str]) -> dict[str, str]:
    """What restricts a process to its devices. `device_ids` counts within what the caller itself may see."""
    if backend.device in ("cpu", "mps"):
        return {"CUDA_VISIBLE_DEVICES": ""}
    variables = {"CUDA_DEVICE_ORDER": env.get("CUDA_DEVICE_ORDER", "PCI_BUS_ID")}  # as nvidia-smi numbers them
    if backend.device_ids is not None:
        names = [str(index) for index in backend.device_ids]
        if env.get("CUDA_VISIBLE_DEVICES"):
            allowed = env["CUDA_VISIBLE_DEVICES"].split(",")
            names = [allowed[index] if index < len(allowed) else "-1" for index in backend.device_ids]
        variables["CUDA_VISIBLE_DEVICES"] = ",".join(names)
    return variables


def worker_environment(experiment: Experiment) -> dict[str, str]:
    given = getattr(experiment.launcher, "env", {})
    merged = {"HF_HUB_DISABLE_PROGRESS_BARS": "1", "PYTHONUNBUFFERED": "1", **os.environ, **given}
    env = {name: value for name, value in merged.items() if value is not None}
    return env | device_variables(experiment.backend, env)


def devices_of(experiment: Experiment) -> list[str]:
    """The physical devices that a point may use: GPUs by their UUIDs, or the CPU."""
    found = [gpu["uuid"] for gpu in gpus.visible(worker_environment(experiment))]
    index = (experiment.backend.device or "").partition(":")[2]
    return (found[int(index) : int(index) + 1] if index else found) or ["cpu"]


@dataclass(frozen=True)
class Interpreter:
    """All that libraries can read at import. Workers may share a fork server only if this is equal."""

    command: tuple[str, ...]
    env: tuple[tuple[str, str], ...]
    cwd: str

    @classmethod
    def of(cls, experiment: Experiment) -> Self:
        config = experiment.launcher
        assert isinstance(config, ProcessConfig)
        env = tuple(sorted(worker_environment(experiment).items()))
        return cls((config.python or sys.executable,), env, os.getcwd())

    def start(self, entry: str, descriptors: Sequence[int], output: int) -> subprocess.Popen[bytes]:
        """Call the function at `entry` with the descriptors, in a session that the terminal's signals do not reach."""
        try:
            return subprocess.Popen(
                [*self.command, str(BOOT), entry, *map(str, descriptors)],
                env=dict(self.env),
                cwd=self.cwd,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=descriptors,
                start_new_session=True,
            )
        except OSError as error:
            raise PointFailure(f"{self.command[0]} could not be started: {error}. Check launcher.python.") from None

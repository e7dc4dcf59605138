"""Starting a Python interpreter for a worker or a fork server."""

import os
import shutil
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from steadybench.config.backend import BackendConfig
from steadybench.config.experiment import Experiment
from steadybench.config.launcher import ProcessConfig
from steadybench.config.model import ModelConfig
from steadybench.core.errors import PointFailure
from steadybench.launchers.redirect import Checkout
from steadybench.system import cpu, gpus

BOOT = Path(__file__).with_name("boot.py")
_FOR_THE_LOG = ("HF_HUB_DISABLE_PROGRESS_BARS", "HF_DATASETS_DISABLE_PROGRESS_BARS", "PYTHONUNBUFFERED")


def device_variables(backend: BackendConfig, env: Mapping[str, str]) -> dict[str, str]:
    """What restricts a process to its devices. `device_ids` counts within what the caller itself may see."""
    if backend.device in ("cpu", "mps"):
        return {"CUDA_VISIBLE_DEVICES": ""}
    variables = {"CUDA_DEVICE_ORDER": env.get("CUDA_DEVICE_ORDER", "PCI_BUS_ID")}  # as nvidia-smi numbers them
    if backend.device_ids is not None:
        names = [str(index) for index in backend.device_ids]
        if "CUDA_VISIBLE_DEVICES" in env:  # an empty one allows no GPU
            allowed = env["CUDA_VISIBLE_DEVICES"].replace(",", " ").split()
            names = [allowed[index] if index < len(allowed) else "-1" for index in backend.device_ids]
        variables["CUDA_VISIBLE_DEVICES"] = ",".join(names)
    return variables


def _environment(backend: BackendConfig, own: Mapping[str, str | None]) -> dict[str, str]:
    merged = {**dict.fromkeys((*_FOR_THE_LOG, "HF_HUB_DISABLE_TELEMETRY"), "1"), **os.environ, **own}
    env = {name: value for name, value in merged.items() if value is not None}
    return env | device_variables(backend, env)


def worker_environment(experiment: Experiment) -> dict[str, str]:
    return _environment(experiment.backend, experiment.launcher.env)


def devices_of(experiment: Experiment) -> list[str]:
    """The physical devices that a point may use: GPUs by their UUIDs, or the CPU."""
    if (experiment.backend.device or experiment.quantization.device) == "cpu":
        return ["cpu"]
    found = [gpu["uuid"] for gpu in gpus.visible(worker_environment(experiment))]
    index = (experiment.backend.device or "").partition(":")[2]
    return (found[int(index) : int(index) + 1] if index else found) or ["cpu"]


def _cores(config: ProcessConfig) -> tuple[int, ...]:
    if not config.cpu_affinity:
        return ()
    if sys.platform != "linux":
        raise PointFailure("launcher.cpu_affinity works only on Linux. Remove the key.", "unsupported")
    allowed = cpu.allowed_cores()
    if outside := [core for core in config.cpu_affinity if core not in allowed]:
        raise PointFailure(
            f"launcher.cpu_affinity names core {outside[0]}, which this process may not use. "
            f"Choose among {','.join(map(str, allowed))}.",
            "unsupported",
        )
    return tuple(sorted(config.cpu_affinity))


def _numactl(config: ProcessConfig, env: dict[str, str]) -> tuple[str, ...]:
    """The words to put before the interpreter. They are tried first, so that a refusal is not taken for a crash."""
    if not config.numactl:
        return ()
    program = shutil.which("numactl", path=env.get("PATH"))
    if not program:
        raise PointFailure(
            "launcher.numactl needs the numactl program, which is not on PATH. Install it (apt install numactl), "
            "or use launcher.cpu_affinity.",
            "unsupported",
        )
    policy = {key: value for key, value in config.numactl_kwargs.items() if value is not False}
    words = (program, *(f"--{key}" if value is True else f"--{key}={value}" for key, value in policy.items()))
    tried = subprocess.run(
        [*words, "/bin/sh", "-c", ":"], env=env, stdin=subprocess.DEVNULL, capture_output=True, text=True
    )
    if tried.returncode:
        said = next((line for line in (tried.stderr + tried.stdout).splitlines() if line.strip()), "no reason given")
        raise PointFailure(
            f"numactl refused {' '.join(words[1:])}: {said.strip()}. Correct launcher.numactl_kwargs; "
            "numactl --hardware lists the nodes.",
            "unsupported",
        )
    return words


@dataclass(frozen=True)
class Interpreter:
    """All that libraries can read at import. Workers may share a fork server only if this is equal."""

    command: tuple[str, ...]
    env: tuple[tuple[str, str], ...]
    cwd: str
    cores: tuple[int, ...]  # none means those of this process
    libraries: tuple[str, ...]  # for a fork server to import
    checkout: Checkout | None = None  # that some of those must come from

    @classmethod
    def of(cls, experiment: Experiment) -> Self:
        config = experiment.launcher
        assert isinstance(config, ProcessConfig)
        if config.start_method == "forkserver" and sys.platform != "linux":
            raise PointFailure("launcher.start_method=forkserver works only on Linux. Remove the key.", "unsupported")
        env = worker_environment(experiment)
        command = (*_numactl(config, env), config.python or sys.executable)
        return cls(command, tuple(sorted(env.items())), os.getcwd(), _cores(config), experiment.model.libraries)

    @classmethod
    def usual(cls, overrides: Sequence[str]) -> Self:
        """That of a transformers model under the default launcher."""
        env = _environment(BackendConfig(device="cpu" if "backend.device=cpu" in overrides else None), {})
        return cls((sys.executable,), tuple(sorted(env.items())), os.getcwd(), (), ModelConfig.libraries)

    def start(self, entry: str, descriptors: Sequence[int], output: int) -> subprocess.Popen[bytes]:
        """Call the function at `entry` with the descriptors, in a session that the terminal's signals do not reach."""
        try:
            with ExitStack() as pinned:
                if self.cores:  # the child inherits this thread's, so no library ever sees other cores
                    pinned.callback(os.sched_setaffinity, 0, os.sched_getaffinity(0))
                    os.sched_setaffinity(0, self.cores)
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

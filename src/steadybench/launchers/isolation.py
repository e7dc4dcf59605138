"""Looks for another process on a worker's GPUs. The parent does it while the worker waits between calls."""

import os
from contextlib import suppress
from typing import ClassVar

from steadybench.config.experiment import Experiment
from steadybench.config.launcher import ProcessConfig
from steadybench.config.schema import not_applicable
from steadybench.core.errors import PointFailure
from steadybench.core.result import Notice
from steadybench.launchers.interpreter import devices_of
from steadybench.system import gpus


class Isolation:
    _live: ClassVar[list["Isolation"]] = []  # a gate's other side is this command's own, and no intruder

    def __init__(self, experiment: Experiment, pid: int) -> None:
        assert isinstance(experiment.launcher, ProcessConfig)
        self._fatal = experiment.launcher.device_isolation_action == "error"
        self._pid = pid
        self._visible = [device for device in devices_of(experiment) if device != "cpu"]
        self._gpus = self._visible if getattr(experiment.backend, "device_map", None) else self._visible[:1]
        self._told = False
        # Whatever holds a GPU before any worker of ours does is a stranger, however it is numbered.
        self._strangers = {
            pid for gpu in self._visible if not self._workers_on(gpu) for pid in gpus.processes(gpu) or ()
        }
        self._live.append(self)

    def keep_to(self, index: int | None) -> None:
        """Watch one GPU alone, as a rank does, or none."""
        self._gpus = [] if index is None else self._visible[index : index + 1]

    def close(self) -> None:
        self._live.remove(self)

    @classmethod
    def _workers_on(cls, gpu: str) -> list["Isolation"]:
        return [watch for watch in cls._live if gpu in watch._gpus]

    def _is_ours(self, pid: int) -> bool:
        with suppress(OSError):
            pid = pid and os.getpgid(pid)  # a worker leads the group of all that it starts
        return any(watch._pid == pid for watch in self._live)

    def _intruders(self, gpu: str, listed: set[int]) -> str | None:
        others = {pid for pid in listed if not self._is_ours(pid)}
        if others != listed:
            return ", ".join(map(str, sorted(others))) or None
        # In a container the driver may use the host's numbers. Then each of our workers accounts for one entry.
        workers = self._workers_on(gpu)
        known = others & {pid for watch in workers for pid in watch._strangers}
        if len(others - known) > len(workers):
            return f"among {', '.join(map(str, sorted(others)))}"
        return ", ".join(map(str, sorted(known))) or None

    def check(self) -> list[Notice]:
        """What the result should say, once. Raises PointFailure if the action is `error`."""
        notice = None if self._told else self._look()
        self._told |= notice is not None
        return [notice] if notice else []

    def _look(self) -> Notice | None:
        if not self._visible:
            return not_applicable("launcher.device_isolation", "the point uses no NVIDIA GPU")
        for gpu in self._gpus:
            listed = gpus.processes(gpu)
            if listed is None:
                message = (
                    f"The driver does not list the processes on {gpu}, so launcher.device_isolation cannot tell "
                    "whether it is shared. Check with nvidia-smi."
                )
            elif found := self._intruders(gpu, listed):
                message = (
                    f"Another process (pid {found}) was using {gpu}, so times and free memory are not this model's "
                    "alone. Stop it, or choose another GPU with backend.device_ids."
                )
            else:
                continue
            if self._fatal:
                raise PointFailure(message)
            return Notice(code="device_shared", message=message)
        return None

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
from steadybench.measure.session import Progress, Stage
from steadybench.system import gpus


class Isolation:
    _live: ClassVar[list["Isolation"]] = []  # a gate's other side is this command's own, and no intruder

    def __init__(self, experiment: Experiment, pid: int) -> None:
        assert isinstance(experiment.launcher, ProcessConfig)
        self._fatal = experiment.launcher.device_isolation_action == "error"
        self._pid = pid
        self._visible = [device for device in devices_of(experiment) if device != "cpu"]
        self._gpus = self._visible if experiment.backend.placement else self._visible[:1]
        self._told = self._has_called = False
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

    def check(self, event: Progress | None = None) -> list[Notice]:
        """What the result should say, once. Raises PointFailure if the action is `error`."""
        if self._told:
            return []
        if not self._visible:
            self._told = True
            return [not_applicable("launcher.device_isolation", "the point uses no GPU")]
        message = self._doubt()
        if message and self._fatal:
            raise PointFailure(message)
        self._told = bool(message)
        self._has_called |= event is not None and event.stage == Stage.FIRST_CALL
        return [Notice(code="device_shared", message=message)] if message else []

    def _doubt(self) -> str | None:
        lists = {gpu: gpus.processes(gpu) for gpu in self._gpus}
        for gpu, listed in lists.items():
            if listed is None or (self._has_called and not any(lists.values())):  # the worker itself should be there
                return (
                    f"The driver lists no process on {gpu}, not even the worker, so launcher.device_isolation cannot "
                    "tell whether it is shared. That is usual in a container, on a MIG instance and with ROCm. Check "
                    "with nvidia-smi or amd-smi on the host."
                )
            if found := self._intruders(gpu, listed):
                return (
                    f"Another process (pid {found}) was using {gpu}, so times and free memory are not this model's "
                    "alone. Stop it, or choose another GPU with backend.device_ids."
                )
        return None

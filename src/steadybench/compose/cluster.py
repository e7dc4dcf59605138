"""Runs points as jobs of Hydra's submitit plug-in: on a Slurm cluster, or its local stand-in."""

import json
import os
import time
import uuid
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from steadybench.analysis.assemble import assemble
from steadybench.compose.cluster_job import Job, Orders
from steadybench.compose.grid import Grid
from steadybench.compose.submit import submit
from steadybench.core import store
from steadybench.core.errors import ConfigError
from steadybench.launchers.interpreter import devices_of
from steadybench.measure.session import Progress
from steadybench.studies.bench.bench import Observer
from steadybench.studies.points import Plan
from steadybench.studies.sweep import folder_of

_PLUGIN = "hydra_plugins.hydra_submitit_launcher."


def launcher_kind(grid: Grid) -> str | None:
    """`slurm` or `local`; None for Hydra's basic launcher, which means this machine's own runner."""
    target = str(grid.base.keys.raw["launcher"].get("_target_"))
    if target.endswith(".BasicLauncher") or grid.base.keys.launcher_ignored:
        return None
    if not target.startswith(_PLUGIN):
        raise ConfigError(f"{target} is not supported. Valid hydra/launcher: basic, submitit_slurm, submitit_local.")
    if not grid.sweeping:
        raise ConfigError("Hydra uses hydra/launcher only in a sweep. Add -m, even for one point.")
    return "slurm" if target.endswith("SlurmLauncher") else "local"


class ClusterRunner:
    def __init__(self, grid: Grid, checked: Plan, observer: Observer) -> None:
        self._grid = grid
        self._plan = checked
        self._observer = observer
        self._local = launcher_kind(grid) == "local"
        self._folder = next(iter(checked.folders)).absolute() / ".jobs" / uuid.uuid4().hex[:8]
        self._orders = Orders(self._folder)
        self._finished: dict[int, Path] = {}

    @property
    def results(self) -> list[Path]:
        return [self._finished[position] for position in sorted(self._finished)]

    def run(self) -> None:
        for folder in (*self._plan.folders, self._folder):
            store.check_writable(folder)
        self._observer.begin(len(self._plan), self._plan.trials, 0)
        for wave in self._waves():
            jobs = dict(zip(wave, self._submit(wave), strict=True))
            try:
                self._await(jobs)
            finally:
                for job in jobs.values():
                    job.cancel(check=False)

    def _waves(self) -> Iterator[list[int]]:
        """Slurm gets all points at once. Local jobs all start at once, so a wave holds those that share no device."""
        wave: list[int] = []
        taken: set[str] = set()
        for position, point in zip(self._plan.positions, self._plan, strict=True):
            experiment = point.experiment
            if experiment.refusal:
                self._fail(position, "unsupported", experiment.refusal)
                continue
            devices = set(devices_of(experiment)) if self._local and experiment.launcher.waits_for_device else set()
            if taken & devices or (self._local and len(wave) >= max(2, os.cpu_count() or 1)):
                yield wave
                wave, taken = [], set()
            wave.append(position)
            taken |= devices
        yield wave

    def _submit(self, positions: list[int]) -> list[Any]:
        for position in positions:
            self._orders.write(position, self._plan.source[position])
        kind = "local" if self._local else "slurm"
        return submit(self._grid, kind, Job(self._folder), positions, self._orders.variables())

    def _await(self, jobs: dict[int, Any]) -> None:
        """Removes each job from `jobs` when it has ended."""
        pause = 0.2
        while jobs:
            self._observer.progress(
                Progress("running jobs", len(self._finished), len(self._plan), f"{len(jobs)} to end")
            )
            time.sleep(pause)
            pause = min(1.0 if self._local else 10.0, pause * 1.5)
            for position in [position for position, job in jobs.items() if job.done()]:
                job = jobs.pop(position)
                if failure := self._failure(position, job):
                    self._fail(position, *failure)
                else:
                    self._report(position)

    def _failure(self, position: int, job: Any) -> tuple[str, str] | None:
        with suppress(OSError, ValueError):
            told = json.loads((self._folder / f"{position}.done").read_text())
            return (told[0], told[1]) if told else None
        state = str(job.state)
        return {"TIMEOUT": "timeout", "OUT_OF_MEMORY": "out_of_memory"}.get(state, "crashed"), (
            f"Job {job.job_id} ended as {state} without a result. See {job.paths.stderr}, and check "
            "hydra.launcher.timeout_min and hydra.launcher.mem_gb."
        )

    def _fail(self, position: int, status: str, message: str) -> None:
        point = self._plan.source[position]
        folder = folder_of(point.experiment)
        with folder.held():
            folder.save_failure(assemble(point.experiment, point.command, [], (status, message)))
        self._report(position)

    def _report(self, position: int) -> None:
        point = self._plan.source[position]
        self._finished[position] = folder_of(point.experiment).result
        self._observer.finished(point, store.read(self._finished[position]))

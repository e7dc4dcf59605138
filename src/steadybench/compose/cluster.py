"""Hands points to Hydra's submitit plug-in: a Slurm cluster, or its local stand-in.

Each job runs the ordinary runner on one point and writes to the same store. The plug-in pickles and logs what it
is given, so it gets only the point's number; secrets reach the job through its environment.
"""

import json
import os
import time
import uuid
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

from hydra._internal.callbacks import Callbacks
from hydra.core.plugins import Plugins
from hydra.types import HydraContext, RunMode
from omegaconf import DictConfig, OmegaConf

from steadybench import redact, store
from steadybench.analysis.assemble import assemble
from steadybench.compose.grid import Grid
from steadybench.config.experiment import Experiment
from steadybench.errors import ConfigError, SteadybenchError
from steadybench.launchers.base import Launchers
from steadybench.launchers.interpreter import devices_of
from steadybench.points import Plan, Point, plan
from steadybench.runner import Observer, Runner, folder_of
from steadybench.session import Progress

_SECRETS = "STEADYBENCH_SECRETS"
_PLUGIN = "hydra_plugins.hydra_submitit_launcher."


def launcher_kind(grid: Grid) -> str | None:
    """`slurm` or `local`; None for Hydra's basic launcher, which means this machine's own runner."""
    target = str(grid.base.composed.hydra.launcher._target_)
    if target.endswith(".BasicLauncher"):
        return None
    if not target.startswith(_PLUGIN):
        raise ConfigError(f"{target} is not supported. Valid hydra/launcher: basic, submitit_slurm, submitit_local.")
    if not grid.sweeping:
        raise ConfigError("Hydra uses hydra/launcher only in a sweep. Add -m, even for one point.")
    return "slurm" if target.endswith("SlurmLauncher") else "local"


@dataclass
class Job:
    """Runs on the node."""

    folder: Path

    def __call__(self, config: DictConfig) -> None:
        """Leaves word of how it ended, because Hydra would swallow an exception and end the job as if all were well."""
        failure = None
        try:
            self._measure(json.loads((self.folder / f"{config.point}.json").read_text()))
        except Exception as error:
            if type(error).__name__ == "UncompletedJobError":  # submitit's warning that the time is nearly up
                failure = "timeout", "The job reached its time limit. Raise hydra.launcher.timeout_min."
            else:
                failure = "error", redact.scrub(f"The job failed: {type(error).__name__}: {error}")
        (self.folder / f"{config.point}.done").write_text(json.dumps(failure))

    def _measure(self, order: dict[str, Any]) -> None:
        text = order["config"]
        for placeholder, secret in json.loads(os.environ.pop(_SECRETS, "{}")).items():
            text = text.replace(placeholder, json.dumps(secret)[1:-1])
        checked = plan([Point(Experiment.from_dict(json.loads(text)), order["command"])])
        with Launchers(many=checked.trials > 1) as launchers:
            Runner(checked, Observer(), launchers).run()


class ClusterRunner:
    def __init__(self, grid: Grid, checked: Plan, observer: Observer) -> None:
        self._grid = grid
        self._plan = checked
        self._observer = observer
        self._local = launcher_kind(grid) == "local"
        self._folder = next(iter(checked.folders)).absolute() / ".jobs" / uuid.uuid4().hex[:8]
        self._placeholders: dict[str, str] = {}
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

    def _write_order(self, position: int) -> None:
        point = self._plan.source[position]
        text = json.dumps(point.experiment.asked)
        for secret in redact.secrets_in(point.experiment.asked):
            placeholder = self._placeholders.setdefault(secret, f"<secret {len(self._placeholders)}>")
            escaped = json.dumps(secret)[1:-1]
            text = text.replace(f'"{escaped}"', f'"{placeholder}"').replace(f":{escaped}@", f":{placeholder}@")
        path = self._folder / f"{position}.json"
        with store.writing(path):
            path.write_text(json.dumps({"config": text, "command": point.command}))

    def _submit(self, positions: list[int]) -> list[Any]:
        import submitit

        for position in positions:
            self._write_order(position)
        loader, hydra = self._grid.composer.search.loader, self._grid.base.composed.hydra
        settings = ["hydra.output_subdir=null", "hydra/job_logging=disabled", f"hydra.sweep.dir='{self._folder}'"]
        choice = f"hydra/launcher=submitit_{'local' if self._local else 'slurm'}"
        carrier = loader.load_configuration(None, [*settings, choice], RunMode.MULTIRUN)
        carrier.hydra.launcher.merge_with(OmegaConf.to_container(hydra.launcher))
        context = HydraContext(config_loader=loader, callbacks=Callbacks())
        launcher = Plugins.instance().instantiate_launcher(context, Job(self._folder), carrier)
        jobs: list[Any] = []
        map_array = submitit.AutoExecutor.map_array

        def submit_only(*arguments: Any) -> list[Any]:
            # Left alone, the plug-in waits for its jobs in silence and gives up on all when one fails.
            jobs.extend(map_array(*arguments))
            return []

        secrets = json.dumps({placeholder: secret for secret, placeholder in self._placeholders.items()})
        with (
            mock.patch.object(submitit.AutoExecutor, "map_array", submit_only),
            mock.patch.dict(os.environ, {_SECRETS: secrets}),
        ):
            try:
                launcher.launch([[f"+point={position}"] for position in positions], initial_job_idx=positions[0])
            except (RuntimeError, OSError) as error:
                raise SteadybenchError(
                    f"The jobs could not be submitted: {error} Run this where sbatch works and check the "
                    "hydra.launcher keys, or try hydra/launcher=submitit_local."
                ) from None
        return jobs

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

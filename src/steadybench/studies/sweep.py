"""Points → trials → results, on this machine or as a cluster's jobs.

The runner goes round the points, one trial of each at a time, so that the machine's drift falls on all of
them alike. All that it knows between two trials is on disk, which is what lets a killed sweep resume.
"""

import json
import os
import random
import time
import uuid
from collections.abc import Iterator
from dataclasses import asdict
from functools import cache, partial
from pathlib import Path
from typing import Any

from steadybench.analysis.assemble import assemble
from steadybench.config.experiment import Experiment
from steadybench.core import redact, store
from steadybench.core.errors import PointFailure, StoreError
from steadybench.core.result import Environment, Result, Trial
from steadybench.core.store import PointFolder
from steadybench.launchers.interpreter import devices_of
from steadybench.launchers.slurm import Failure, Jobs, Queue
from steadybench.measure.session import Progress, Stage
from steadybench.studies.bench import Bench, Entrant, Observer
from steadybench.studies.points import Plan, Point, plan
from steadybench.system import environment

_SECRETS = "STEADYBENCH_SECRETS"


def folder_of(experiment: Experiment) -> PointFolder:
    return PointFolder(experiment.parent_folder, experiment.point())


class Resume:
    """Whether work that is already on disk still holds."""

    def __init__(self, bench: Bench) -> None:
        self._bench = bench
        self._surroundings: dict[str, dict[str, Any] | None] = {}
        self._told: set[str] = set()

    def kept(self, experiment: Experiment, folder: PointFolder) -> Result | None:
        """The stored result, if the point need not be measured again."""
        if experiment.resume and folder.result.exists():
            try:
                result = store.read(folder.result)
            except StoreError as error:
                self._tell_once(f"{error} Its point is measured again, and the file is kept under another name.")
                return None
            if result.ok and self.holds(experiment, folder, result.environment):
                return result
        return None

    def adopt_trials(self, experiment: Experiment, folder: PointFolder, run: str) -> None:
        """Take over the finished trials of an interrupted point."""
        for other in folder.unfinished_runs():
            trials = folder.unfinished(other)
            if trials and self.holds(experiment, folder, trials[0]["ranks"][0]["environment"]):
                folder.adopt_unfinished(other, run)
                return

    def holds(self, experiment: Experiment, folder: PointFolder, then: Environment) -> bool:
        now = self._now(experiment, folder)
        if now is None:
            return False
        if changes := environment.differences(then, now):
            self._tell_once(f"Stored results are measured again where these have changed: {', '.join(changes)}.")
        return not changes

    def _now(self, experiment: Experiment, folder: PointFolder) -> dict[str, Any] | None:
        """Asked of a worker, since `launcher.python` and the rest decide what it sees, and once for all like points."""
        backend = experiment.backend
        names = [value for value in asdict(backend).values() if isinstance(value, str | list | dict)]  # of files, say
        key = repr([experiment.launcher, experiment.model, names, backend.random_weights, experiment.datasets])
        if key not in self._surroundings:
            try:
                job = "steadybench.launchers.worker.surroundings"
                self._surroundings[key] = self._bench.ask(Entrant(experiment, folder.log), job)[0]
            except PointFailure:
                self._surroundings[key] = None  # the trial will meet the same failure, and record it
        return self._surroundings[key]

    def _tell_once(self, message: str) -> None:
        if message not in self._told:
            self._told.add(message)
            self._bench.observer.tell(message)


class Runner:
    def __init__(self, plan: Plan, bench: Bench) -> None:
        self._plan, self.bench, self._observer = plan, bench, bench.observer
        self._resume = Resume(bench)
        self._run = uuid.uuid4().hex[:12]
        self._finished: dict[int, Path] = {}

    @property
    def results(self) -> list[Path]:
        """The result files of the points that have ended so far, in the plan's order."""
        return [self._finished[position] for position in sorted(self._finished)]

    def run(self) -> None:
        for folder in self._plan.folders:
            store.check_writable(folder)
        pending = dict(self._still_to_do())
        self._observer.begin(len(self._plan), sum(pending.values()), len(self._finished))
        order, shuffler = list(pending), random.Random(0)
        while order:
            for position in order:
                self._visit(position)
            *others, last = order
            order = [position for position in others if position not in self._finished]
            shuffler.shuffle(order)
            if last not in self._finished:  # never first, or two of its trials would be neighbours
                order.insert(shuffler.randint(min(1, len(order)), len(order)), last)

    def _still_to_do(self) -> Iterator[tuple[int, int]]:
        """Each unfinished point's position, and the number of trials that it lacks."""
        for position in self._plan.positions:
            experiment, done = self._plan.source[position].experiment, 0
            if experiment.resume and not experiment.refusal and (folder := folder_of(experiment)).path.exists():
                if self._resume.kept(experiment, folder):
                    self._finished[position] = folder.result
                    continue
                done = max((len(folder.unfinished(run)) for run in folder.unfinished_runs()), default=0)
            yield position, 0 if experiment.refusal else experiment.scenario.trials - done

    def _visit(self, position: int) -> None:
        """Give a point its next trial, and its result if that was the last."""
        point = self._plan.source[position]
        experiment, folder = point.experiment, folder_of(point.experiment)
        waiting = Progress("waiting for another command on this point", stage=Stage.WAITING)
        with folder.held(lambda: self._observer.progress(waiting), alone=not experiment.launcher.spans_nodes):
            if experiment.refusal:
                result = assemble(experiment, point.command, [], ("unsupported", experiment.refusal))
                folder.save_failure(result)
            elif self._resume.kept(experiment, folder):  # by another writer, meanwhile
                self._finished[position] = folder.result
                return
            else:
                if experiment.resume and not folder.unfinished(self._run):
                    self._resume.adopt_trials(experiment, folder, self._run)
                trials = folder.unfinished(self._run)
                self._observer.trial(point, len(trials) + 1)
                trials.append(self._trial(experiment, folder, first=not trials))
                if trials[-1]["status"] == "ok" and len(trials) < experiment.scenario.trials:
                    folder.save_unfinished(self._run, trials)
                    return
                result = assemble(experiment, point.command, trials)
                folder.save(result)
            self._finished[position] = folder.result
            folder.drop_unfinished(self._run)
        self._observer.finished(point, result)

    def _trial(self, experiment: Experiment, folder: PointFolder, first: bool) -> Trial:
        entrant = Entrant(experiment, folder.log)
        with self.bench.holding(experiment):
            trial = self.bench.measure(entrant)
            if first and trial["status"] == "ok" and "profile" in experiment.scenario.changed():
                self._add_profile(entrant, folder, trial)
        return trial

    def _add_profile(self, entrant: Entrant, folder: PointFolder, trial: Trial) -> None:
        """Whatever becomes of the profile, the trial's samples stand."""
        where = {"folder": str(folder.path.absolute()), "name": store.unused_name("trace", time.time())}
        try:
            profiles = self.bench.ask(entrant, "steadybench.measure.turns.profile", **where)
        except PointFailure as failure:
            message = redact.scrub(f"The point was measured, but it has no profile. {failure}")
            trial["ranks"][0]["warnings"].append({"code": "no_profile", "message": message})
        else:
            for rank, profile in zip(trial["ranks"], profiles, strict=True):
                rank["profile"] = profile


def _hidden(data: Any, public: Any, secrets: list[Any]) -> Any:
    """`data`, where each value that differs from the `public` one has moved to `secrets` and left its index."""
    if isinstance(data, dict):
        return {key: _hidden(value, public[key], secrets) for key, value in data.items()}
    if json.dumps(data) == json.dumps(public):
        return data
    if data not in secrets:
        secrets.append(data)
    return {_SECRETS: secrets.index(data)}


@cache
def _runner(config: str, *command: str) -> Runner:
    """One for the job's life, so that work which begins again keeps its finished trials."""
    secrets = json.loads(os.environ.pop(_SECRETS))
    asked = json.loads(config, object_hook=lambda found: secrets[found[_SECRETS]] if _SECRETS in found else found)
    checked = plan([Point(Experiment.from_dict(asked), list(command))])
    return Runner(checked, Bench(Observer(), many=checked.trials > 1))


def _measure(config: str, command: list[str]) -> None:
    """On the node."""
    runner = _runner(config, *command)
    with runner.bench:
        runner.run()


class ClusterRunner(Runner):
    """Each point is a job: the ordinary runner on that one point, which writes to the same store."""

    def __init__(self, checked: Plan, bench: Bench, queue: Queue) -> None:
        super().__init__(checked, bench)
        self._queue = queue

    def run(self) -> None:
        folder = next(iter(self._plan.folders)).absolute() / ".jobs" / uuid.uuid4().hex[:8]
        for place in (*self._plan.folders, folder):
            store.check_writable(place)
        self._observer.begin(len(self._plan), self._plan.trials, 0)
        jobs = Jobs(self._queue, folder, self._observer.tell)
        try:
            for wave in self._waves():
                self._submit(jobs, wave)
                for position, failure in jobs.endings(self._waiting):
                    self._finish(position, failure)
        finally:
            jobs.cancel()

    def _waves(self) -> Iterator[list[int]]:
        """Slurm gets all points at once. Local jobs all start at once, so a wave holds those that share no device."""
        wave: list[int] = []
        taken: set[str] = set()
        local = self._queue.local
        for position in self._plan.positions:
            experiment = self._plan.source[position].experiment
            if experiment.refusal:
                self._finish(position, ("unsupported", experiment.refusal))
                continue
            devices = set(devices_of(experiment)) if local and experiment.launcher.waits_for_device else set()
            if taken & devices or (local and len(wave) >= max(2, os.cpu_count() or 1)):
                yield wave
                wave, taken = [], set()
            wave.append(position)
            taken |= devices
        yield wave

    def _submit(self, jobs: Jobs, wave: list[int]) -> None:
        """Jobs are stored as files, so secrets reach them through their environment."""
        secrets: list[Any] = []
        work = {}
        for position in wave:
            point = self._plan.source[position]
            config = _hidden(point.experiment.asked, redact.redacted(point.experiment.asked), secrets)
            work[position] = partial(_measure, json.dumps(config), point.command)
        jobs.submit(work, {_SECRETS: json.dumps(secrets)})

    def _waiting(self, states: str) -> None:
        self._observer.progress(Progress("running jobs", len(self._finished), len(self._plan), states))

    def _finish(self, position: int, failure: Failure | None) -> None:
        point = self._plan.source[position]
        folder = folder_of(point.experiment)
        if failure:
            with folder.held():
                folder.save_failure(assemble(point.experiment, point.command, [], failure))
        self._finished[position] = folder.result
        self._observer.finished(point, store.read(folder.result))

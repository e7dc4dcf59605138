"""Points → trials → results.

The runner goes round the points, one trial of each at a time, so that the machine's drift falls on all of
them alike. All that it knows between two trials is on disk, which is what lets a killed sweep resume.
"""

import random
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

from steadybench.analysis.assemble import assemble
from steadybench.config.experiment import Experiment
from steadybench.core import redact, store
from steadybench.core.errors import PointFailure
from steadybench.core.result import Trial
from steadybench.core.store import PointFolder
from steadybench.measure.session import Progress, Stage
from steadybench.studies.bench import Bench, Entrant
from steadybench.studies.points import Plan
from steadybench.studies.resume import Resume


def folder_of(experiment: Experiment) -> PointFolder:
    return PointFolder(experiment.parent_folder, experiment.point())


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
        with folder.held(lambda: self.bench.waits(waiting), alone=not experiment.launcher.spans_nodes):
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

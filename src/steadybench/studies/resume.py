"""Whether work that is already on disk still holds."""

from dataclasses import asdict
from typing import Any

from steadybench.config.experiment import Experiment
from steadybench.core import store
from steadybench.core.errors import PointFailure, StoreError
from steadybench.core.result import Environment
from steadybench.core.store import PointFolder
from steadybench.studies.bench.bench import Bench
from steadybench.studies.bench.player import Entrant
from steadybench.system import environment


class Resume:
    def __init__(self, bench: Bench) -> None:
        self._bench = bench
        self._surroundings: dict[str, dict[str, Any] | None] = {}
        self._told: set[str] = set()

    def is_done(self, experiment: Experiment, folder: PointFolder) -> bool:
        if not folder.result.exists():
            return False
        try:
            result = store.read(folder.result)
        except StoreError as error:
            self._tell_once(f"{error} Its point is measured again, and the file is kept under another name.")
            return False
        return result.ok and self._holds(experiment, folder, result.environment)

    def adopt_trials(self, experiment: Experiment, folder: PointFolder, run: str) -> None:
        """Take over the finished trials of an interrupted point."""
        for other in folder.unfinished_runs():
            trials = folder.unfinished(other)
            if trials and self._holds(experiment, folder, trials[0]["ranks"][0]["environment"]):
                folder.adopt_unfinished(other, run)
                return

    def _holds(self, experiment: Experiment, folder: PointFolder, then: Environment) -> bool:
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

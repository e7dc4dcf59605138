"""Asks a worker for each point's sizes. The worker stays, so points that share a model share the work."""

import json
import re
import tempfile
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from steadybench.config.experiment import Experiment
from steadybench.core import redact
from steadybench.core.errors import PointFailure
from steadybench.launchers.base import Launchers, Worker
from steadybench.system import environment

FIGURES = ("parameters", "weights", "cache")


@dataclass(slots=True)
class Estimate:
    """Bytes are those of one rank."""

    device: str | None = None  # cpu, cuda or mps
    parameters: int | None = None
    weights: int | None = None
    cache: int | None = None
    unknown: dict[str, str] = field(default_factory=dict)  # figure → why
    caveats: list[str] = field(default_factory=list)


class Estimator:
    """It never raises for a point: what cannot be estimated is unknown, with the reason."""

    def __init__(self) -> None:
        self._stack = ExitStack()
        self._launchers = self._stack.enter_context(Launchers(many=False))
        self._log = Path(self._stack.enter_context(tempfile.TemporaryDirectory()), "worker.log")
        self._workers: dict[str, Worker] = {}
        self._fatal: dict[str, str] = {}  # a model that ended its worker is not tried again

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        with self._stack:
            for worker in self._workers.values():
                worker.close(gently=False)  # it holds nothing worth tidying, and an exit would take a second

    def estimate(self, experiment: Experiment) -> Estimate:
        if not (job := experiment.model.estimator):
            return Estimate(unknown=dict.fromkeys(FIGURES, "only running your code would tell"))
        # Points that differ only in how they are tuned can be read by one worker.
        env = {k: v for k, v in experiment.launcher.env.items() if not environment.TUNING.match(k)}
        launcher = {"python": getattr(experiment.launcher, "python", None), "env": env}
        place = json.dumps(launcher, sort_keys=True)
        model = json.dumps([place, experiment.model.name, experiment.backend.model])
        if model not in self._fatal:
            try:
                if place not in self._workers:
                    reader = Experiment.from_dict({"launcher": launcher})
                    self._workers[place] = self._launchers.start(reader, self._log)
                estimate = Estimate(**self._workers[place].ask(job, asked=experiment.asked)[0])
                estimate.unknown = {name: redact.scrub(reason) for name, reason in estimate.unknown.items()}
                return estimate
            except PointFailure as failure:
                if worker := self._workers.pop(place, None):
                    worker.close(gently=False)
                cause = re.sub(r" (The traceback is in|Its log shows|See its log)[^.]*\.", "", str(failure))
                self._fatal[model] = redact.scrub(f"the worker that reads its shape failed: {cause.rstrip('.')}")
        return Estimate(unknown=dict.fromkeys(FIGURES, self._fatal[model]))

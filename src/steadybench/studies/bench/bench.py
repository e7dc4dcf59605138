"""The one way in which a study reaches workers: `measure` for a point alone, `heat` for points that take turns."""

import time
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, Self

from steadybench.analysis.assemble import timestamp
from steadybench.config.experiment import Experiment
from steadybench.core import redact, store
from steadybench.core.errors import PointFailure
from steadybench.core.result import Result, Trial
from steadybench.launchers.base import Launchers
from steadybench.launchers.interpreter import devices_of
from steadybench.measure.session import Progress, Stage
from steadybench.studies.bench.heat import Heat
from steadybench.studies.bench.player import TURNS, Entrant, Player
from steadybench.studies.points import Point


class Observer:
    """Told what happens, between timed calls. This one says nothing."""

    def begin(self, points: int, trials: int, kept: int) -> None:
        """`trials` are still to be measured; `kept` points already have a result that holds."""

    def trial(self, point: Point, number: int) -> None:
        pass

    def progress(self, event: Progress) -> None:
        pass

    def finished(self, point: Point, result: Result) -> None:
        pass

    def tell(self, message: str) -> None:
        pass


class Bench:
    """For a `with` block in one thread: the kernel ends its fork servers with the thread that started them.

    `many` is whether more than one worker will be needed.
    """

    def __init__(self, observer: Observer, many: bool = True) -> None:
        self.observer = observer
        self._launchers = Launchers(many)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self._launchers.close()

    def _start(self, entrant: Entrant) -> Player:
        return Player(entrant, self._launchers, self.observer.progress)

    def holding(self, experiment: Experiment) -> AbstractContextManager[None]:
        """Keeps other commands that share the output folder off the point's devices."""
        if not experiment.launcher.waits_for_device:
            return nullcontext()
        detail = "another command is measuring into this output folder"
        waiting = Progress("waiting for the device", detail=detail, stage=Stage.WAITING)
        return store.holding_devices(experiment.folder, devices_of(experiment), lambda: self.observer.progress(waiting))

    def ask(self, entrant: Entrant, job: str, **arguments: Any) -> list[Any]:
        """Each rank's answer to a job that measures nothing, from a worker of its own. Raises EntrantFailure."""
        with self._start(entrant) as player:
            return player.ask(job, **arguments)

    def measure(self, entrant: Entrant, scores_only: bool = False) -> Trial:
        """One trial, in a fresh worker. A failure is a trial too."""
        trial = Trial(status="ok", error=None, started_at=timestamp(), seconds=0, start_method="", ranks=[])
        started = time.monotonic()
        try:
            with self._start(entrant) as player:
                trial["start_method"] = player.start_method
                trial["ranks"] = player.ask(f"{TURNS}.score" if scores_only else "steadybench.launchers.worker.trial")
        except PointFailure as failure:
            trial["status"], trial["error"] = failure.status, redact.scrub(str(failure))
        trial["seconds"] = time.monotonic() - started
        return trial

    @contextmanager
    def heat(self, entrants: Iterable[Entrant], *, memory: bool = False, timed: bool = True) -> Iterator[Heat]:
        """A fresh worker for each, started in this order, loaded and warm. Raises EntrantFailure."""
        with Heat(self._start, memory, timed) as heat:
            for entrant in entrants:
                heat.enter(entrant)
            yield heat

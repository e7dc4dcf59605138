"""The one way in which a study reaches workers: `measure` for a point alone, `heat` for points that take turns."""

import random
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, Self

from steadybench.analysis.assemble import timestamp
from steadybench.analysis.verdicts.pairs import Side
from steadybench.config.experiment import Experiment
from steadybench.core import redact, store
from steadybench.core.errors import PointFailure
from steadybench.core.result import Result, Trial
from steadybench.launchers.base import Launchers
from steadybench.launchers.interpreter import devices_of
from steadybench.measure.session import Progress, Stage
from steadybench.studies.bench.player import TURNS, Entrant, EntrantFailure, Player
from steadybench.studies.points import Point
from steadybench.system import cgroup

BUSY_CORES = 0.1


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


class Heat(ExitStack):
    """Any number of live workers that take turns of a few calls, so that the machine's drift falls on all alike.

    Entrants may enter and leave between turns. One that fails is out, and the others can go on.
    """

    def __init__(self, start: Callable[[Entrant], Player], memory: bool, timed: bool) -> None:
        super().__init__()
        self._start, self._memory, self._timed = start, memory, timed
        self._ends: dict[Entrant, ExitStack] = {}
        self._random = random.Random()  # unseeded, so that no order favours the same entrant in every heat
        self.players: dict[Entrant, Player] = {}
        self.pausing = False  # one uses the CPU between its calls, so each is stopped outside its own turn

    def enter(self, entrant: Entrant) -> None:
        room = cgroup.free_memory() if self.players else None
        if room is not None and any(room <= other.held_bytes for other in self.players.values()):  # swapping is silent
            raise EntrantFailure(entrant, "It does not fit in memory beside the others.", "out_of_memory")
        end = self._ends[entrant] = self.enter_context(ExitStack())
        self.players[entrant] = end.enter_context(self._start(entrant))
        try:
            with self._playing(entrant) as player:
                player.begin(self._memory)
                if self._timed and entrant.idle_cores is None:
                    entrant.idle_cores = player.idle_cores()
        except EntrantFailure as failure:
            failure.crowded = bool(self.players)
            raise
        self.pausing |= (entrant.idle_cores or 0) > BUSY_CORES
        for player in self.players.values():
            player.pause(self.pausing)

    @contextmanager
    def _playing(self, entrant: Entrant) -> Iterator[Player]:
        try:
            yield self.players[entrant]
        except EntrantFailure:
            del self.players[entrant]
            with self._ends.pop(entrant):
                raise

    def orders(self, turns: int) -> list[list[Entrant]]:
        """Random ones, for an even number of turns. Each has its reverse among them, so no place favours anyone."""
        drawn = [self._random.sample(list(self.players), len(self.players)) for _ in range(turns // 2)]
        return self._random.sample([*drawn, *(order[::-1] for order in drawn)], 2 * len(drawn))

    def turn(self, order: Sequence[Entrant], play: Callable[[Player], object]) -> None:
        """Each of these that is still in the heat plays once."""
        for entrant in filter(self.players.__contains__, order):
            with self._playing(entrant) as player:
                play(player)
                player.pause(self.pausing)

    def leave(self, entrant: Entrant, with_output: bool = False, with_work: bool = False) -> Side:
        """End its worker, and give the record of all its turns."""
        with self._playing(entrant) as player:
            side = player.finish(with_output, with_work)
        del self.players[entrant]
        self._ends.pop(entrant).close()
        return side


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

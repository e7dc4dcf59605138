"""The one way in which a study reaches workers: `measure` for a point alone, `heat` for points that take turns."""

import math
import os
import platform
import random
import signal
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypedDict

from steadybench.analysis.assemble import timestamp
from steadybench.analysis.verdicts.pairs import Side
from steadybench.config.experiment import Experiment
from steadybench.core import redact, store
from steadybench.core.errors import PointFailure
from steadybench.core.result import Call, Result, Trial
from steadybench.launchers.base import Launchers, Report
from steadybench.launchers.forkserver import end_head_start
from steadybench.launchers.interpreter import devices_of
from steadybench.launchers.process import ProcessWorker
from steadybench.measure.session import Progress, Stage
from steadybench.studies.points import Point
from steadybench.studies.watchdog import Watchdog
from steadybench.system import cgroup, cpu

_TURNS = "steadybench.measure.turns"
BUSY_CORES = 0.1


@dataclass(eq=False)
class Entrant:
    """A point as the bench takes it, and what has been learnt from its workers so far."""

    experiment: Experiment
    log: Path
    name: str = ""  # among the others of its study
    patience: float = math.inf  # seconds, before a worker that is stuck counts as hanging
    quiet: bool = False  # whether its steps go unreported
    first_start: float = 0  # the seconds of it, with its imports, downloads and cold caches; 0 until it has run
    idle_cores: float | None = None  # what it uses between calls
    held_bytes: int = 0  # by its last worker; 0 until it has run


class Cutoff(NamedTuple):
    """A trial ends at its first calls if they are all worse than this."""

    metric: str
    cutoff: float


class Ready(TypedDict):
    """A rank's answer to `begin`."""

    host: str
    pids: list[int]
    call: float  # the seconds of a round
    batches: int  # the calls in one
    samples: int  # those calls, or the requests in a window
    token_times: list[float]  # of its last call; none unless it can stop at each
    spinning: float  # the cores that it uses just after a call
    held: int  # bytes


class EntrantFailure(PointFailure):
    def __init__(self, entrant: Entrant, message: str, status: str) -> None:
        super().__init__(message, status)
        self.entrant = entrant
        self.crowd = 0  # the others that were alive when it failed to start


class Player(ExitStack):
    """An entrant's fresh worker, for a `with` block. Whatever is asked of it may raise EntrantFailure."""

    def __init__(self, entrant: Entrant, launchers: Launchers, report: Report) -> None:
        super().__init__()
        self.entrant, self._report = entrant, report
        self._started = time.monotonic()
        self._engine_pids: list[int] = []
        self._paused = False
        self.core: int | None = None  # where its next turn is to start
        self._watchdog = Watchdog(entrant.patience, list, lambda: False)
        with self._step("starting"):
            self.worker = worker = self.enter_context(launchers.start(entrant.experiment, entrant.log, self._progress))
        self.callback(self.pause, False)
        self._watchdog = Watchdog(
            entrant.patience,
            lambda: [*worker.pids, *self._engine_pids],
            lambda: entrant.experiment.backend.compiles or worker.awaits_errand,
        )

    def _progress(self, event: Progress) -> None:
        self._watchdog.progressed(event)
        if not self.entrant.quiet:
            self._report(event._replace(phase=f"{event.phase} ({self.entrant.name})") if self.entrant.name else event)

    @contextmanager
    def _step(self, phase: str, expected: float | None = None) -> Iterator[None]:
        try:
            with self._watchdog.watching(phase, expected):
                yield
        except PointFailure as failure:
            raise EntrantFailure(self.entrant, str(failure), failure.status) from None

    def ask(self, job: str, phase: str = "starting", expected: float | None = None, **arguments: Any) -> list[Any]:
        """Each rank's answer. `expected` is the seconds that such a job took before."""
        self.pause(False)
        with self._step(phase, expected):
            return self.worker.ask(job, **arguments)

    def begin(self, memory: bool, salt: int) -> None:
        """Load the model and warm it up for turns."""
        ranks: list[Ready] = self.ask(f"{_TURNS}.begin", memory=memory, core=self.core, salt=salt)
        self.call_seconds = max(rank["call"] for rank in ranks)
        self.batches, self.token_times = ranks[0]["batches"], ranks[0]["token_times"]
        self.samples = ranks[0]["samples"]
        self.spins = len(ranks) == 1 and ranks[0]["spinning"] > BUSY_CORES  # ranks take a long pause for a hang
        self.entrant.held_bytes = sum(rank["held"] for rank in ranks)
        local = [rank for rank in ranks if rank["host"] == platform.node()]
        self._engine_pids = [pid for rank in local for pid in rank["pids"]]
        self.start_seconds = time.monotonic() - self._started
        self.entrant.first_start = self.entrant.first_start or self.start_seconds
        self.entrant.quiet = True  # its later workers only repeat these steps

    def burst(self, calls: int) -> None:
        self.ask(f"{_TURNS}.burst", "timed calls", calls * self.call_seconds, calls=calls, core=self.core)

    def interleave(self, rounds: int, tokens: int) -> float | None:
        """The next short turn of so many rounds. Gives the rounds done, or None when all are."""
        job = f"{_TURNS}.interleave"
        done: float | None = self.ask(
            job, "timed calls", self.call_seconds, rounds=rounds, tokens=tokens, core=self.core
        )[0]
        return done

    def calls(self) -> list[list[Call]]:
        """Each rank's, of all turns so far."""
        return self.ask(f"{_TURNS}.calls_so_far")

    def first_tokens(self, calls: int) -> list[float]:
        """A burst of calls that end at their first token."""
        times: list[float] = self.ask(
            f"{_TURNS}.first_tokens", "timed calls", self.call_seconds, calls=calls, core=self.core
        )[0]
        return times

    def stint(self, calls: int, seconds: float) -> None:
        self.ask(f"{_TURNS}.stint", "timed calls", calls=calls, seconds=seconds, core=self.core)

    def pause(self, paused: bool) -> None:
        """Stop every process of the engine, until the next question."""
        for pid in self._engine_pids if paused != self._paused else ():
            with suppress(ProcessLookupError):  # the next question finds out what became of it
                os.kill(pid, signal.SIGSTOP if paused else signal.SIGCONT)
        self._paused = paused

    def finish(self, with_output: bool, with_work: bool) -> Side:
        """`with_work` counts the operations and bytes of a call too."""
        side = Side(settings=self.entrant.experiment.settings(), start_method=self.worker.start_method, ranks=[])
        for answer in self.ask(f"{_TURNS}.finish", "reading what ran", with_output=with_output, with_work=with_work):
            side["ranks"].append(answer["record"])
            if answer["output"]:
                side.setdefault("output", answer["output"])
        return side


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
        self._core: int | None = None
        self._random = random.Random()  # unseeded, so that no order favours the same entrant in every heat
        self._salt = self._random.getrandbits(48)
        self.players: dict[Entrant, Player] = {}
        self.pausing = False  # one uses the CPU between its calls, so each is stopped outside its own turn

    def enter(self, entrant: Entrant) -> None:
        room = cgroup.free_memory() if self.players else None
        need = entrant.held_bytes or max((other.entrant.held_bytes for other in self.players.values()), default=0)
        try:
            if room is not None and room <= need:  # swapping is silent
                raise EntrantFailure(entrant, "It does not fit in memory beside the others.", "out_of_memory")
            self.players[entrant] = self.enter_context(self._start(entrant))
            with self._playing(entrant) as player:
                player.begin(self._memory, self._salt)
                if self._timed and entrant.idle_cores is None:
                    entrant.idle_cores = max(player.ask(f"{_TURNS}.idle_cores", "resting", player.call_seconds))
        except EntrantFailure as failure:
            failure.crowd = len(self.players)
            raise
        self.pausing |= player.spins or (entrant.idle_cores or 0) > BUSY_CORES
        for player in self.players.values():
            player.pause(self.pausing)

    @contextmanager
    def _playing(self, entrant: Entrant) -> Iterator[Player]:
        player = self.players[entrant]
        alone = player.worker.pid if isinstance(player.worker, ProcessWorker) else None  # ranks need a core each
        player.core = self._core if alone else None
        try:
            yield player
            self._core = cpu.last_core(alone) if alone else self._core
        except EntrantFailure:
            with self.players.pop(entrant):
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

    def interleave(self, rounds: int, tokens: int) -> None:
        """All go through so many rounds side by side: whoever is furthest behind has the next short turn."""
        done: dict[Entrant, float | None] = dict.fromkeys(self.players, 0.0)
        while behind := {entrant: part for entrant, part in done.items() if part is not None}:
            last = min(behind, key=lambda entrant: (behind[entrant], self._random.random()))
            self.turn([last], lambda player: done.update({player.entrant: player.interleave(rounds, tokens)}))

    def leave(self, entrant: Entrant, with_output: bool = False, with_work: bool = False) -> Side:
        """End its worker, and give the record of all its turns."""
        with self.players.pop(entrant) as player:
            return player.finish(with_output, with_work)


class Bench(AbstractContextManager["Bench"]):
    """For a `with` block in one thread: the kernel ends its fork servers with the thread that started them.

    `many` is whether more than one worker will be needed.
    """

    def __init__(self, observer: Observer, many: bool = True) -> None:
        self.observer = observer
        self._launchers = Launchers(many)

    def __exit__(self, *details: object) -> None:
        self._launchers.close()

    def start(self, entrant: Entrant) -> Player:
        return Player(entrant, self._launchers, self.observer.progress)

    def waits(self, event: Progress) -> None:
        """For another command, which may be measuring."""
        end_head_start()
        self.observer.progress(event)

    def holding(self, experiment: Experiment) -> AbstractContextManager[None]:
        """Keeps other commands that share the output folder off the point's devices."""
        if not experiment.launcher.waits_for_device:
            return nullcontext()
        detail = "another command is measuring into this output folder"
        waiting = Progress("waiting for the device", detail=detail, stage=Stage.WAITING)
        return store.holding_devices(experiment.folder, devices_of(experiment), lambda: self.waits(waiting))

    def ask(self, entrant: Entrant, job: str, **arguments: Any) -> list[Any]:
        """Each rank's answer to a job that measures nothing, from a worker of its own. Raises EntrantFailure."""
        with self.start(entrant) as player:
            return player.ask(job, **arguments)

    def measure(self, entrant: Entrant, scores_only: bool = False, cutoff: Cutoff | None = None) -> Trial:
        """One trial, in a fresh worker. A failure is a trial too."""
        job = (
            f"{_TURNS}.score" if scores_only else f"{_TURNS}.screen" if cutoff else "steadybench.launchers.worker.trial"
        )
        trial = Trial(status="ok", error=None, started_at=timestamp(), seconds=0, start_method="", ranks=[])
        started = time.monotonic()
        try:
            with self.start(entrant) as player:
                trial["start_method"] = player.worker.start_method
                trial["ranks"] = player.ask(job, **(cutoff._asdict() if cutoff else {}))
        except PointFailure as failure:
            trial["status"], trial["error"] = failure.status, redact.scrub(str(failure))
        trial["seconds"] = time.monotonic() - started
        return trial

    @contextmanager
    def heat(self, entrants: Iterable[Entrant], *, memory: bool = False, timed: bool = True) -> Iterator[Heat]:
        """A fresh worker for each, started in this order, loaded and warm. Raises EntrantFailure."""
        with Heat(self.start, memory, timed) as heat:
            for entrant in entrants:
                heat.enter(entrant)
            yield heat

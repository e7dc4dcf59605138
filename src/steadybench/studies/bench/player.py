"""A point's worker, seen from the parent: what is asked of it, and what it answers."""

import math
import os
import platform
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, TypedDict

from steadybench.analysis.verdicts.pairs import Side
from steadybench.config.experiment import Experiment
from steadybench.core.errors import PointFailure
from steadybench.launchers.base import Launchers, Report
from steadybench.measure.session import Progress
from steadybench.studies.bench.watchdog import Watchdog

TURNS = "steadybench.measure.turns"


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


class Ready(TypedDict):
    """A rank's answer to `begin`."""

    host: str
    pids: list[int]
    call: float  # seconds, of its fastest so far
    held: int  # bytes


class EntrantFailure(PointFailure):
    def __init__(self, entrant: Entrant, message: str, status: str) -> None:
        super().__init__(message, status)
        self.entrant = entrant
        self.crowded = False  # it failed to start while others were alive


class Player:
    """An entrant's fresh worker, for a `with` block. Whatever is asked of it may raise EntrantFailure."""

    def __init__(self, entrant: Entrant, launchers: Launchers, report: Report) -> None:
        self.entrant, self._report = entrant, report
        self._started = time.monotonic()
        self._engine_pids: list[int] = []
        self._paused = False
        self._watchdog = Watchdog(entrant.patience, list, lambda: False)
        with self._step("starting"):
            self._worker = worker = launchers.start(entrant.experiment, entrant.log, self._progress)
        self.start_method = worker.start_method
        self._watchdog = Watchdog(
            entrant.patience,
            lambda: [*worker.pids, *self._engine_pids],
            lambda: entrant.experiment.backend.compiles or worker.awaits_errand,
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        self.pause(False)
        self._worker.close(gently=kind is None)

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
            return self._worker.ask(job, **arguments)

    def begin(self, memory: bool) -> None:
        """Load the model and warm it up for turns."""
        ranks: list[Ready] = self.ask(f"{TURNS}.begin", memory=memory)
        self.call_seconds = max(rank["call"] for rank in ranks)
        self.held_bytes = sum(rank["held"] for rank in ranks)
        local = [rank for rank in ranks if rank["host"] == platform.node()]
        self._engine_pids = [pid for rank in local for pid in rank["pids"]]
        self.start_seconds = time.monotonic() - self._started
        self.entrant.first_start = self.entrant.first_start or self.start_seconds
        self.entrant.quiet = True  # its later workers only repeat these steps

    def burst(self, calls: int) -> None:
        self.ask(f"{TURNS}.burst", "timed calls", calls * self.call_seconds, calls=calls)

    def stint(self, calls: int, seconds: float) -> None:
        self.ask(f"{TURNS}.stint", "timed calls", calls=calls, seconds=seconds)

    def idle_cores(self) -> float:
        return float(max(self.ask(f"{TURNS}.idle_cores", "resting", self.call_seconds)))

    def pause(self, paused: bool) -> None:
        """Stop every process of the engine, until the next question."""
        for pid in self._engine_pids if paused != self._paused else ():
            with suppress(ProcessLookupError):  # the next question finds out what became of it
                os.kill(pid, signal.SIGSTOP if paused else signal.SIGCONT)
        self._paused = paused

    def finish(self, with_output: bool, with_work: bool) -> Side:
        """`with_work` counts the operations and bytes of a call too."""
        side = Side(settings=self.entrant.experiment.settings(), start_method=self.start_method, ranks=[])
        for answer in self.ask(f"{TURNS}.finish", "reading what ran", with_output=with_output, with_work=with_work):
            side["ranks"].append(answer["record"])
            if answer["output"]:
                side.setdefault("output", answer["output"])
        return side

"""One side of a gate, seen from the parent: its current worker, and what is asked of it."""

import copy
import os
import platform
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from steadybench.analysis.assemble import timestamp
from steadybench.analysis.verdicts.pairs import Side
from steadybench.config.experiment import Experiment
from steadybench.config.launcher import ProcessConfig
from steadybench.core.errors import PointFailure
from steadybench.core.result import Trial
from steadybench.launchers.base import Launchers, Report
from steadybench.measure.session import Progress
from steadybench.studies.bench.watchdog import Watchdog

_JOBS = "steadybench.measure.turns"


class SideFailure(Exception):
    def __init__(self, side: str, failure: PointFailure) -> None:
        super().__init__(str(failure))
        self.side, self.status = side, failure.status


class Player:
    def __init__(
        self, side: str, experiment: Experiment, launchers: Launchers, log: Path, report: Report, patience: float
    ) -> None:
        self.side, self.log = side, log
        self._launchers, self._report = launchers, report
        self._settings = experiment.settings()
        self._experiment = copy.copy(experiment)
        launcher = self._experiment.launcher = copy.copy(experiment.launcher)
        assert isinstance(launcher, ProcessConfig)
        compiles = any(getattr(experiment.backend, key, False) for key in ("torch_compile", "deepspeed_inference"))
        self._watchdog = Watchdog(patience, launcher.timeout, compiles)
        launcher.timeout = None  # the launcher's clock would also run while the other side works
        self.has_run = False
        self.one_off_seconds = 0.0  # the first start, with its imports, downloads and cold caches
        self.start_seconds = 0.0
        self.ready: list[dict[str, Any]] = []  # each rank's answer to `begin`

    def _progress(self, event: Progress) -> None:
        self._watchdog.progressed(event.phase)
        if not self.has_run:
            self._report(event._replace(phase=f"{event.phase} ({self.side})"))

    @contextmanager
    def _step(self, phase: str, expected: float | None = None) -> Iterator[None]:
        try:
            with self._watchdog.watching(phase, expected):
                yield
        except PointFailure as failure:
            raise SideFailure(self.side, failure) from None

    def _ask(self, job: str, phase: str, expected: float | None = None, **arguments: Any) -> list[Any]:
        with self._step(phase, expected):
            return self._worker.ask(f"{_JOBS}.{job}", **arguments)

    @contextmanager
    def _fresh_worker(self) -> Iterator[None]:
        self._watchdog.new_worker(None)
        with self._step("starting"):
            self._worker = worker = self._launchers.start(self._experiment, self.log, self._progress)
        with worker:
            pid = getattr(worker, "pid", None) or os.getpid()
            self._watchdog.new_worker(pid, lambda: getattr(worker, "aside_pid", None))
            yield

    def score(self) -> Trial:
        """One trial in a worker of its own, for its scores and not its times."""
        trial = Trial(status="ok", error=None, started_at=timestamp(), seconds=0, start_method="", ranks=[])
        started = time.monotonic()
        with self._fresh_worker():
            trial["start_method"], trial["ranks"] = self._worker.start_method, self._ask("score", "starting")
        trial["seconds"], self.has_run = time.monotonic() - started, True
        return trial

    @contextmanager
    def playing(self, memory: bool) -> Iterator[None]:
        """A fresh worker, loaded and warm."""
        started, self.ready = time.monotonic(), []
        with self._fresh_worker():
            self.ready = self._ask("begin", "starting", memory=memory)
            self.start_seconds = time.monotonic() - started
            self.one_off_seconds = self.one_off_seconds or self.start_seconds
            self.has_run = True
            yield

    @property
    def call_seconds(self) -> float:
        return float(max(rank["call"] for rank in self.ready))

    def burst(self, calls: int) -> None:
        self._ask("burst", "timed calls", calls * self.call_seconds, calls=calls)

    def stint(self, calls: int, seconds: float) -> None:
        self._ask("stint", "timed calls", calls=calls, seconds=seconds)

    def idle_cores(self) -> float:
        return float(max(self._ask("idle_cores", "resting", self.call_seconds)))

    def pause(self, paused: bool) -> None:
        for rank in self.ready:
            if rank["host"] == platform.node():
                with suppress(ProcessLookupError):  # the next question finds out what became of it
                    os.kill(rank["pid"], signal.SIGSTOP if paused else signal.SIGCONT)

    def finish(self, with_output: bool) -> Side:
        side = Side(settings=self._settings, start_method=self._worker.start_method, ranks=[])
        for answer in self._ask("finish", "reading what ran", with_output=with_output):
            side["ranks"].append(answer["record"])
            if answer["output"]:
                side.setdefault("output", answer["output"])
        return side

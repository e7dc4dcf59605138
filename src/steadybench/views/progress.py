"""Progress on standard error. It is drawn only when an event comes, while the worker waits, never by a timer."""

import time
from typing import Self, TextIO

from rich.console import Console, Group
from rich.live import Live
from rich.text import Text

from steadybench.analysis.rows import latency_metric
from steadybench.core import redact
from steadybench.core.result import Result
from steadybench.measure.session import Progress, Stage
from steadybench.studies.bench import Observer
from steadybench.studies.points import Point
from steadybench.views import units
from steadybench.views.document import printable

_BAR = 24


def _bar(share: float) -> Text:
    filled = round(_BAR * min(1, share))
    return Text.assemble(("━" * filled, "cyan"), ("─" * (_BAR - filled), "bright_black"))


class Display(Observer):
    """On a terminal, bars that are redrawn in place, and cleared at the end.

    Anywhere else, or with no `bars`: a line for each step of a single trial, or for each point of a sweep.
    """

    def __init__(self, stream: TextIO, bars: bool = True) -> None:
        self._stream, console = stream, Console(file=stream)
        self._bars = bars and stream.isatty() and not console.is_dumb_terminal
        self._live = Live(
            console=console, auto_refresh=False, transient=True, redirect_stdout=False, redirect_stderr=False
        )
        self._points = self._trials = 1
        self._ended = self._begun = 0
        self._first_work: float | None = None
        self._phases: set[str] = set()  # those told in this trial; a second worker goes through some again
        self._told_of_crowd = False

    def __enter__(self) -> Self:
        if self._bars:
            self._live.start()
        return self

    def __exit__(self, *details: object) -> None:
        self._live.stop()

    def tell(self, message: str) -> None:
        message = printable(redact.scrub(message))
        if self._bars:
            self._live.console.print(Text(message))
        else:
            print(message, file=self._stream, flush=True)

    def begin(self, points: int, trials: int, kept: int) -> None:
        self._points, self._trials, self._ended = points, trials, kept
        if kept:
            self.tell(f"Resuming: {kept} of {units.counted(points, 'point')} already measured.")

    def trial(self, point: Point, number: int) -> None:
        self._label, self._left = point.label, self._time_left()
        self._begun += 1
        self._phases.clear()
        if point.experiment.scenario.trials > 1 and not self._bars:
            self.tell(f"{point.label} trial {number} of {point.experiment.scenario.trials}".strip())

    def progress(self, event: Progress) -> None:
        if self._first_work is None and event.stage == Stage.LOADING:  # imports and downloads do not recur
            self._first_work = time.monotonic()
        slow = event.stage in (Stage.DOWNLOADING, Stage.WAITING)
        if not self._bars and event.phase not in self._phases and (slow or (self._points == 1 and self._trials <= 1)):
            self.tell(f"{event.phase} ...")
        self._phases.add(event.phase)
        if event.crowded_by and not self._told_of_crowd:
            self._told_of_crowd = True
            self.tell(
                f"Other work is taking {event.crowded_by:.1f} cores, so this may run several times longer. Stop it, "
                "or add launcher.env.OMP_WAIT_POLICY=PASSIVE so that waiting threads do not spin."
            )
        if self._bars:
            self._draw(event)

    def _draw(self, event: Progress) -> None:
        lines = []
        if self._begun and self._trials > 1:
            overall = f"trial {self._begun} of {self._trials}"
            done = _bar((self._begun - 1) / self._trials)
            lines += [Text.assemble(f"{overall:<20}", done, f" {self._left}"), Text(printable(self._label), "dim")]
        bar = _bar(event.done / event.total) if event.total else ""
        lines.append(Text.assemble((f"{event.phase + ' ':<20}", "bold"), bar, " " * bool(bar), printable(event.detail)))
        for line in lines:
            line.no_wrap, line.overflow = True, "ellipsis"
        self._live.update(Group(*lines), refresh=True)

    def _time_left(self) -> str:
        done = self._begun
        if not done or self._first_work is None or done >= self._trials:
            return ""
        return f"about {units.duration((time.monotonic() - self._first_work) / done * (self._trials - done))} left"

    def finished(self, point: Point, result: Result) -> None:
        self._ended += 1
        if result.trials:  # a point that failed early gives up its other trials
            self._trials -= point.experiment.scenario.trials - len(result.trials)
        if self._points > 1 and not (self._bars and result.ok):
            latency = result.value(latency_metric(result))
            parts = [result.status, units.quantity(latency, "s") if latency else "", self._time_left()]
            self.tell(f"[{self._ended}/{self._points}] {point.label}: {', '.join(filter(None, parts))}")

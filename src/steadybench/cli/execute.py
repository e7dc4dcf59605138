"""Runs a grid and reports on it: the one way through, for the command and for the Python API."""

import importlib
import shlex
import sys
from contextlib import suppress
from pathlib import Path

from steadybench.analysis import ranking
from steadybench.analysis.rows import LATENCY, Row, number
from steadybench.compose import overrides
from steadybench.compose.grid import Grid, queue_of
from steadybench.config.launcher import InlineConfig
from steadybench.config.serving import LOADS
from steadybench.core import order, redact, store
from steadybench.core.errors import EXIT_FAILED, EXIT_OK, EXIT_REFUSED
from steadybench.core.files import write_atomically
from steadybench.launchers.forkserver import end_head_start
from steadybench.studies.bench import Bench
from steadybench.studies.cluster import ClusterRunner
from steadybench.studies.points import plan
from steadybench.studies.sweep import Runner
from steadybench.views import document, point, sweep, units
from steadybench.views.document import Document, Line
from steadybench.views.notices import about_secrets, where
from steadybench.views.progress import Display


class Execution:
    """Building one checks every point, and raises ConfigError before anything has run."""

    def __init__(self, grid: Grid) -> None:
        self._grid = grid
        self._queue = queue_of(grid)
        self.plan = plan(grid)
        self._first = next(iter(self.plan)).experiment  # it says where the output goes
        self.results: list[Path] = []
        self.exit_code = EXIT_OK
        self._next_step: Document = []

    def run(self) -> None:
        """Whatever ends it, the points that have finished are in `results` and are reported."""
        inline = isinstance(self._first.launcher, InlineConfig)  # bars would overwrite a debugger's prompt
        observer = Display(sys.stderr, bars=not inline)
        bench = Bench(observer, many=self.plan.trials > 1)
        if self._queue:
            end_head_start()
        runner = ClusterRunner(self.plan, bench, self._queue) if self._queue else Runner(self.plan, bench)
        try:
            with observer, bench:
                for note in self._grid.notes:
                    observer.tell(note)
                if self.plan.repeats:
                    repeats = units.counted(self.plan.repeats, "point")
                    observer.tell(f"note: left out {repeats} equal to an earlier one.")
                if len(self.plan) > 1:
                    with suppress(Exception):  # now, while the fork server imports. `_write_page` tells of a failure
                        importlib.import_module("steadybench.views.html.page")
                runner.run()
        finally:
            self.results = runner.results
            if self.results:
                self._report()
            if self.results and len(self.plan) > 1:
                self._write_page()
        if self._first.print_report:
            document.show(self._next_step, sys.stdout)

    def _write_page(self) -> None:
        """The results hold all that the page does, so no failure here is worth an error."""
        path = self._first.folder / "report.html"
        try:
            from steadybench.views.html.page import Report

            write_atomically(path, Report(self.results).html())
        except Exception as error:
            cause = getattr(error, "strerror", None) or f"{type(error).__name__}: {error}"
            retry = shlex.join(["bench", "report", *map(str, self.plan.folders)])
            message = f"{path} was not written: {cause}. The results are intact. To try again: {retry}"
            document.show([Line(redact.scrub(message), "yellow", "warning")], sys.stderr)
        else:
            if self._first.print_report:
                document.show([Line(f"Report: {path}", "dim")], sys.stdout)

    def _report(self) -> None:
        report: Document
        rows = [Row.of(store.read(path)) for path in self.results]
        order.remember(row.place for row in rows if row.place)
        if len(self.plan) == 1:
            result = store.read(self.results[0])
            report, statuses = point.describe(result), {result.status}
        else:
            number(rows)
            ranking.pool(rows)
            folders = Line(f"Results: {', '.join(map(str, self.plan.folders))}", "dim")
            report, statuses = [*sweep.describe(rows), folders], {row.status for row in rows}
            self._next_step = self._how_to_tune(rows)
        self.exit_code = EXIT_OK if statuses == {"ok"} else EXIT_REFUSED if statuses == {"unsupported"} else EXIT_FAILED
        if self._first.log_report:
            store.log_report(
                self._first.folder, shlex.join(self._grid.command), document.plain(report + self._next_step)
            )
        if len(self.plan) == 1 and self.exit_code:
            document.show(report, sys.stderr)
        elif self._first.print_report:
            document.show(report, sys.stdout)
        else:
            document.show([line for line in report if isinstance(line, Line) and "red" in line.style], sys.stderr)

    def _how_to_tune(self, rows: list[Row]) -> Document:
        """For leaders that the sweep could not separate. A tune runs on this machine, and in one folder."""
        found = ranking.rankings(rows)
        if len(found) != 1 or len(leaders := found[0].places[0]) < 2 or self._queue or len(self.plan.folders) > 1:
            return []
        if any(len({row.settings.get(key) for row in rows}) > 1 for key in LOADS):
            return []  # loads are no rivals, and a search for capacity needs a bound that only the user knows
        kept = [line for line in self._grid.overrides if not line.lstrip("+").startswith(("resume=", "output_dir="))]
        aim = ["--minimize", "latency"] if found[0].goal == LATENCY else ["--maximize", "throughput"]
        folder = f"output_dir={overrides.written(self._first.folder)}"
        command = shlex.join(["bench", "tune", *self._grid.composer.flags, *kept, folder, *aim])
        text = (
            f"The sweep cannot tell these apart. A tune starts from its results and races them.{about_secrets(command)}"
        )
        return [Line(text, "cyan", f"leaders{where(sorted(rows[index].number for index in leaders))}", command)]

    def how_to_resume(self) -> str:
        words = [word for word in self._grid.command if not word.startswith("resume=")]
        if not any(word.startswith("output_dir=") for word in words) and len(self.plan.folders) == 1:
            words.append(f"output_dir={overrides.written(self._first.folder)}")
        command = shlex.join([*words, "resume=true"])
        done = f"{len(self.results)} of {units.counted(len(self.plan), 'point')} finished, and nothing stored is lost."
        return f"{done}{about_secrets(command)} To go on:\n  {command}"

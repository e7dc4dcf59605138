"""`bench gate`: measure two variants against each other now, and give a verdict."""

import argparse
import math
import shlex
import sys
from collections.abc import Iterator
from contextlib import suppress
from itertools import product
from typing import TYPE_CHECKING

from steadybench.analysis.verdicts.criteria import Criteria
from steadybench.analysis.verdicts.verdict import CANDIDATE, SIDES, Verdict
from steadybench.cli import judging
from steadybench.cli.arguments import Parser, composer_for
from steadybench.config.experiment import Experiment
from steadybench.core import redact, store
from steadybench.core.errors import ConfigError
from steadybench.studies.bench.bench import Bench
from steadybench.studies.gate.gate import Gate, Limits
from steadybench.studies.gate.sides import Matchup, check, implied_method
from steadybench.studies.points import Point
from steadybench.views import document
from steadybench.views.progress import progress_on
from steadybench.views.verdict import describe

if TYPE_CHECKING:
    from steadybench.compose.grid import Grid

_DESCRIPTION = """\
Measure a candidate against a baseline. The two take turns, a few calls at a time, in fresh pairs
of processes, until the verdict is clear or the budget ends. KEY=VALUE applies to both.

examples:
  bench gate backend.model=distilbert/distilgpt2 --candidate 'backend.torch_dtype=bfloat16'
  bench gate backend.model=distilbert/distilgpt2 --baseline 'launcher.python=../old/.venv'
  bench gate -cn mine --baseline 'launcher.env.PYTHONPATH=base/src' --candidate 'launcher.env.PYTHONPATH=src'
  bench gate -cn mine scenario.drift=true --candidate 'quantization=bnb_nf4' --floor quality.agreement=90%"""


def _seconds(text: str) -> float:
    with suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text} is not a number of seconds above 0")


def _options(arguments: list[str]) -> argparse.Namespace:
    usage = "bench gate [-m] [--config-name NAME] [KEY=VALUE ...] --baseline 'OVERRIDES' --candidate 'OVERRIDES'"
    parser = Parser("bench gate", _DESCRIPTION, judging.EXIT_CODES, usage)
    parser.add_config_arguments()
    for side in SIDES:
        parser.add_argument(f"--{side}", action="append", metavar="'OVERRIDES'", help=f"for the {side} alone")
    judging.add_arguments(parser)
    parser.add_argument("--budget", type=_seconds, default=300, metavar="SECONDS", help="for each point (300)")
    parser.add_argument(
        "--hang-after", type=_seconds, default=60, metavar="SECONDS", help="a side that is stuck this long fails (60)"
    )
    parser.add_argument("--alternate", action="store_true", help="never have both sides in memory at once")
    options = parser.parse_intermixed_args(arguments)
    if options.baseline is None and options.candidate is None:
        parser.error("Say how the sides differ, with --baseline 'KEY=VALUE ...', --candidate 'KEY=VALUE ...' or both")
    for side in SIDES:
        try:
            setattr(options, side, [line for text in getattr(options, side) or () for line in shlex.split(text)])
        except ValueError as error:
            parser.error(f"--{side} cannot be split into overrides: {error}")
    return options


def _side(shared: "Grid", lines: list[str], method: str | None) -> Iterator[Point]:
    from steadybench.compose.grid import Grid

    grid = Grid(shared.composer, lines, shared.sweeping)
    for position, point in enumerate(grid):
        if method and getattr(point.experiment.scenario, "method", None) == "auto":
            chosen = [*grid.lines(position), f"scenario.method={method}"]
            point.experiment = shared.composer.experiment(chosen, shared.sweeping)
        yield point


def _matchups(shared: "Grid", options: argparse.Namespace, criteria: Criteria) -> list[Matchup]:
    """Every point of the shared sweep. A side may sweep too, and then each of its points meets the other side."""
    everywhere = set.intersection(*(set(shared.lines(position)) for position in range(len(shared))))
    found: dict[tuple[str, ...], Matchup] = {}
    for lines in map(shared.lines, range(len(shared))):
        swept = [redact.scrub_override(line) for line in lines if line not in everywhere]
        sides = (_side(shared, [*lines, *getattr(options, side)], implied_method(criteria)) for side in SIDES)
        for points in product(*sides):
            own = [f"{side}: {point.label}" for side, point in zip(SIDES, points, strict=True) if point.label]
            experiments = [point.experiment for point in points]
            label = " ".join([*swept, *own]) or str(experiments[-1].name)
            key = tuple(experiment.point() for experiment in experiments)
            found.setdefault(key, Matchup(label, dict(zip(SIDES, experiments, strict=True))))
    return list(found.values())


def _report(options: argparse.Namespace, gate: Gate, experiment: Experiment) -> None:
    report = describe(gate.verdict, "Pairs")
    judging.write(gate.folder / "verdict.json", store.encode(gate.verdict.to_dict()))
    judging.write_files(options, gate.verdict.to_dict(), report)
    report.append(document.Line(f"Raw data: {gate.folder}", "dim"))
    if experiment.log_report:
        store.log_report(experiment.folder, "bench gate", document.plain(report))
    if experiment.print_report or gate.verdict.exit_code:
        document.show(report, sys.stdout if experiment.print_report else sys.stderr)


def main(arguments: list[str]) -> int:
    options = _options(arguments)
    criteria = judging.criteria_of(options)
    criteria.require_known()

    from steadybench.compose.cluster import launcher_kind
    from steadybench.compose.grid import Grid

    shared = Grid(composer_for(options), options.overrides, options.multirun)
    if launcher_kind(shared) is not None:
        raise ConfigError(
            "A gate runs both sides on this machine. Remove hydra/launcher, and submit the gate as a job."
        )
    matchups = _matchups(shared, options, criteria)
    check(matchups, criteria)
    judging.check_files(options)
    baseline, candidate = (shlex.join(map(redact.scrub_override, getattr(options, side))) for side in SIDES)
    verdict = Verdict(baseline, candidate)
    gate = Gate(matchups, criteria, Limits(options.budget, options.hang_after, options.alternate), verdict)
    try:
        with progress_on(sys.stderr) as observer, Bench(observer) as bench:
            for note in shared.notes:
                observer.tell(note)
            gate.run(bench)
    except KeyboardInterrupt:
        verdict.interrupted = True
    _report(options, gate, matchups[0].sides[CANDIDATE])
    return verdict.exit_code

"""The steps of a tradeoff, with those first that are quickest to fail."""

import uuid
from contextlib import ExitStack

from steadybench.analysis.assemble import assemble
from steadybench.analysis.verdicts.verdict import BASELINE
from steadybench.config.experiment import Experiment
from steadybench.config.run_file import shape_label
from steadybench.config.scenario import InferenceConfig
from steadybench.core import store
from steadybench.core.errors import PointFailure, Unsupported
from steadybench.core.result import Result, Trial
from steadybench.measure.session import Progress
from steadybench.studies.bench.bench import Bench
from steadybench.studies.bench.match import Match, trial_of
from steadybench.studies.bench.player import Entrant, EntrantFailure
from steadybench.studies.points import Point, plan
from steadybench.studies.resume import Resume
from steadybench.studies.sweep import Runner, folder_of
from steadybench.studies.tradeoff.sides import OPTIMIZED, Plan, Sides, with_run_file_keys
from steadybench.studies.tradeoff.summary import Findings


def score(experiment: Experiment, command: list[str], bench: Bench) -> Result:
    runner = Runner(plan([Point(experiment, command)]), bench)
    runner.run()
    return store.read(runner.results[0])


def _pair_ids(result: Result) -> list[str | None]:
    return [trial["ranks"][0].get("turns", {}).get("pair") for trial in result.trials]


def _kept(sides: Sides, resume: Resume) -> dict[str, Result] | None:
    """Stored results that still hold, if they took their turns with each other."""
    if not all(side.resume and resume.is_done(side, folder_of(side)) for side in sides.values()):
        return None
    results = {name: store.read(folder_of(side).result) for name, side in sides.items()}
    one, other = map(_pair_ids, results.values())
    return results if one == other and all(one) else None


def time_in_turns(sides: Sides, command: list[str], bench: Bench) -> dict[str, Result]:
    """Each side is stored as an ordinary result, with a trial for each pair of processes. A failure is stored alone."""
    scenario = next(iter(sides.values())).scenario
    assert isinstance(scenario, InferenceConfig)
    folders = {name: folder_of(side) for name, side in sides.items()}
    trials: dict[str, list[Trial]] = {name: [] for name in sides}
    failures: dict[str, tuple[str, str] | None] = dict.fromkeys(sides)
    entrants = [Entrant(sides[name], folders[name].log, name, quiet=True) for name in sides]
    match, pairs = Match(bench, entrants, seconds=scenario.duration), scenario.trials
    with ExitStack() as stack:
        for folder in folders.values():
            stack.enter_context(folder.held())
        try:
            for done in range(pairs):
                bench.observer.progress(Progress("timing", done, pairs, f"pair {done + 1} of {pairs}"))
                pair, name = match.play(), uuid.uuid4().hex[:12]
                for side in sides:
                    trials[side].append(trial_of(pair, side))
                    for rank in trials[side][-1]["ranks"]:
                        rank["turns"]["pair"] = name
                        rank["warnings"] += match.notices
        except EntrantFailure as failure:
            failures = {failure.entrant.name: (failure.status, str(failure))}
        results = {side: assemble(sides[side], command, trials[side], failed) for side, failed in failures.items()}
        for side, result in results.items():
            folders[side].save(result)
    return results


def _check_fit(steps: Plan, bench: Bench) -> None:
    log = steps.folder / "check.log"
    lengths = list({shape.get("sequence_length") for shape in steps.run.shapes})
    try:
        bench.ask(Entrant(steps.timing[0][BASELINE], log), "steadybench.engines.onnxruntime.fit.check", lengths=lengths)
    except PointFailure as failure:
        message = with_run_file_keys(str(failure))
        if failure.status == "unsupported":
            raise Unsupported(message) from None
        raise PointFailure(f"{message} (Log: {log})", failure.status) from None


def run(findings: Findings, bench: Bench) -> None:
    """Fills `findings`. Raises Unsupported for a model that does not fit the run file."""
    steps, command = findings.plan, findings.command
    whole = Experiment.from_dict(steps.scoring[BASELINE].asked | {"output_dir": str(steps.folder)})
    store.check_writable(steps.folder)
    with bench.holding(whole):
        _check_fit(steps, bench)
        for side in (OPTIMIZED, BASELINE):  # the data, the export and the calibration can all fail in the first
            bench.observer.tell(f"Scoring the {side} model")
            findings.scored[side] = result = score(steps.scoring[side], command, bench)
            if not result.ok:
                return
        resume = Resume(bench)
        for shape, sides in zip(steps.run.shapes, steps.timing, strict=True):
            label, kept = shape_label(shape), _kept(sides, resume)
            bench.observer.tell(f"{'Already timed:' if kept else 'Timing'} {label}")
            findings.timed[label] = kept or time_in_turns(sides, command, bench)

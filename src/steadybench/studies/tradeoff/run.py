"""The steps of a tradeoff, with those first that are quickest to fail."""

from steadybench.analysis.verdicts.verdict import BASELINE
from steadybench.config.experiment import Experiment
from steadybench.core import store
from steadybench.core.errors import PointFailure, Unsupported
from steadybench.core.result import Result
from steadybench.studies.bench.bench import Bench
from steadybench.studies.bench.player import Entrant
from steadybench.studies.points import Point, plan
from steadybench.studies.resume import Resume
from steadybench.studies.sweep import Runner
from steadybench.studies.tradeoff import timing
from steadybench.studies.tradeoff.sides import OPTIMIZED, Plan, with_run_file_keys
from steadybench.studies.tradeoff.summary import Findings
from steadybench.views.tradeoff import shape_label


def score(experiment: Experiment, command: list[str], bench: Bench) -> Result:
    runner = Runner(plan([Point(experiment, command)]), bench)
    runner.run()
    return store.read(runner.results[0])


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
            label, kept = shape_label(shape), timing.kept(sides, resume)
            bench.observer.tell(f"{'Already timed:' if kept else 'Timing'} {label}")
            findings.timed[label] = kept or timing.measure(sides, command, bench)

"""The steps of a tradeoff, with those first that are quickest to fail."""

from steadybench.analysis.verdicts.verdict import BASELINE
from steadybench.config.experiment import Experiment
from steadybench.core import store
from steadybench.core.errors import PointFailure, Unsupported
from steadybench.core.result import Result
from steadybench.launchers.base import Launchers
from steadybench.studies.points import Point, plan
from steadybench.studies.resume import Resume
from steadybench.studies.sweep import Observer, Runner, exclusive_device
from steadybench.studies.tradeoff import timing
from steadybench.studies.tradeoff.sides import OPTIMIZED, Plan, in_run_file_terms
from steadybench.studies.tradeoff.summary import Findings
from steadybench.views.tradeoff import shape_label


def score(experiment: Experiment, command: list[str], launchers: Launchers, observer: Observer) -> Result:
    runner = Runner(plan([Point(experiment, command)]), observer, launchers)
    runner.run()
    return store.read(runner.results[0])


def _check_fit(steps: Plan, launchers: Launchers, observer: Observer) -> None:
    log = steps.folder / "check.log"
    lengths = list({shape.get("sequence_length") for shape in steps.run.shapes})
    try:
        with launchers.start(steps.timing[0][BASELINE], log, observer.progress) as worker:
            worker.ask("steadybench.engines.onnxruntime.fit.check", lengths=lengths)
    except PointFailure as failure:
        message = in_run_file_terms(str(failure))
        if failure.status == "unsupported":
            raise Unsupported(message) from None
        raise PointFailure(f"{message} (Log: {log})", failure.status) from None


def run(findings: Findings, launchers: Launchers, observer: Observer) -> None:
    """Fills `findings`. Raises Unsupported for a model that does not fit the run file."""
    steps, command = findings.plan, findings.command
    whole = Experiment.from_dict(steps.scoring[BASELINE].asked | {"output_dir": str(steps.folder)})
    store.check_writable(steps.folder)
    with exclusive_device(whole, observer.progress):
        _check_fit(steps, launchers, observer)
        for side in (OPTIMIZED, BASELINE):  # the data, the export and the calibration can all fail in the first
            observer.tell(f"Scoring the {side} model")
            findings.scored[side] = result = score(steps.scoring[side], command, launchers, observer)
            if not result.ok:
                return
        resume = Resume(launchers, observer.progress, observer.tell)
        for shape, sides in zip(steps.run.shapes, steps.timing, strict=True):
            label, kept = shape_label(shape), timing.kept(sides, resume)
            observer.tell(f"{'Already timed:' if kept else 'Timing'} {label}")
            findings.timed[label] = kept or timing.measure(sides, command, launchers, observer.progress)

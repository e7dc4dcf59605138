"""An experiment and its trials → a result."""

from datetime import UTC, datetime
from typing import cast

from steadybench.analysis import metrics, warnings
from steadybench.config.experiment import Experiment
from steadybench.config.launcher import ProcessConfig
from steadybench.config.scenario import InferenceConfig
from steadybench.core import redact
from steadybench.core.result import Environment, Result, Trial
from steadybench.system import environment


def timestamp() -> str:
    return datetime.now(UTC).isoformat(timespec="milliseconds")


def assemble(
    experiment: Experiment, command: list[str], trials: list[Trial], failure: tuple[str, str] | None = None
) -> Result:
    """`failure` is a status and its message, for a point that failed outside any trial."""
    failure = failure or next(((t["status"], t["error"] or "") for t in trials if t["status"] != "ok"), None)
    measured = [trial for trial in trials if trial["status"] == "ok"]
    scenario, launcher = experiment.scenario, experiment.launcher
    new_tokens = scenario.new_tokens if isinstance(scenario, InferenceConfig) else None
    result = Result(
        status=failure[0] if failure else "ok",
        error={"message": redact.scrub(failure[1])} if failure else None,
        point=experiment.point(),
        created_at=timestamp(),
        command=command,
        settings=experiment.settings(),
        config=experiment.stored(),
        warnings=warnings.collect(measured, experiment.notices, new_tokens),
        metrics={} if failure else metrics.of_point(measured),
        trials=trials,
    )
    if not measured:
        result.environment = cast(Environment, environment.describe())
        if isinstance(launcher, ProcessConfig) and launcher.python:  # the worker's are not this process's
            del result.environment["python"], result.environment["libraries"]
        return result
    first = measured[0]["ranks"][0]
    result.config["backend"] |= first["resolved"]
    result.effective = first["effective"] | {"start_method": measured[0]["start_method"]}
    result.environment = first["environment"]
    wanted_fork = isinstance(launcher, ProcessConfig) and launcher.start_method == "forkserver"
    if wanted_fork and any(trial["start_method"] == "spawn" for trial in measured):
        message = (
            "launcher.start_method=forkserver was asked for, but the server could not import the libraries or was "
            "not safe to fork, so the worker was spawned. Set launcher.start_method=spawn to skip the attempt."
        )
        result.warnings.append({"code": "spawned", "message": message})
    return result

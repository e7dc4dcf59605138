"""The points of a gate, checked before any of them runs."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

from steadybench.analysis.verdicts.criteria import DRIFT, Criteria, what_gives
from steadybench.config.dataset import DatasetConfig
from steadybench.config.evaluation import EvaluationConfig, score_names
from steadybench.config.experiment import Experiment
from steadybench.config.launcher import ProcessConfig
from steadybench.config.onnx_quantization import OnnxStatic
from steadybench.config.scenario import InferenceConfig
from steadybench.config.schema import not_applicable
from steadybench.core.errors import ConfigError, Unsupported
from steadybench.core.metrics import definition
from steadybench.core.result import Notice


def calibration_keys(dataset: DatasetConfig) -> dict[str, Any]:
    """Labelled data as `quantization.dataset`, which takes no keys about labels."""
    return {key: value for key, value in asdict(dataset).items() if key not in ("eval_split", "ref_keys", "label_map")}


def _to_time(experiment: Experiment) -> Experiment:
    """An evaluation times nothing, so its model's times and memory come from forward calls on random inputs."""
    scenario, data = experiment.scenario, dict(experiment.asked)
    if not isinstance(scenario, EvaluationConfig) or experiment.refusal:
        return experiment
    shapes = {"batch_size": scenario.batch_size or 1, "sequence_length": scenario.max_length}
    data["scenario"] = {"method": "forward", "input_shapes": shapes}
    if isinstance(experiment.quantization, OnnxStatic):
        dataset = calibration_keys(experiment.quantization.examples(experiment))
        data["quantization"] = data["quantization"] | {"dataset": dataset}
    return Experiment.from_dict(data)


def _gives(experiment: Experiment, score: str) -> bool:
    """Whether it may, as far as can be told before the model is read."""
    scenario, task = experiment.scenario, experiment.backend.task
    if not isinstance(scenario, EvaluationConfig):
        return score in DRIFT and bool(getattr(scenario, "drift", False))
    if task and scenario.metrics and scenario.is_regression is not None and not experiment.refusal:
        return score.removeprefix("quality.") in score_names(task, scenario.is_regression, scenario.metrics)
    return score not in DRIFT


@dataclass
class Matchup:
    label: str
    sides: dict[str, Experiment]

    @cached_property
    def timed(self) -> dict[str, Experiment]:
        """The sides as they take turns."""
        return {name: _to_time(side) for name, side in self.sides.items()}

    @property
    def scenarios(self) -> list[InferenceConfig]:
        return [side.scenario for side in self.timed.values() if isinstance(side.scenario, InferenceConfig)]

    @property
    def evaluates(self) -> bool:
        return any(isinstance(side.scenario, EvaluationConfig) for side in self.sides.values())

    @property
    def drifts(self) -> bool:
        return any(getattr(side.scenario, "drift", False) for side in self.sides.values())


def implied_method(criteria: Criteria) -> str | None:
    """What `scenario.method=auto` must mean for the named metrics to exist."""
    methods = {definition(name).method for name in criteria.named} - {None}
    return methods.pop() if len(methods) == 1 else None


def check(matchups: Sequence[Matchup], criteria: Criteria) -> None:
    """Raises ConfigError."""
    for matchup in matchups:
        for side in matchup.sides.values():
            if not isinstance(side.launcher, ProcessConfig):
                raise Unsupported(
                    f"A gate needs fresh processes, which launcher={side.launcher.name} cannot give. "
                    "Use launcher=process."
                )
            if side.launcher.spans_nodes:
                raise Unsupported("A gate runs both sides on one machine. Set launcher.min_nodes and max_nodes to 1.")
            if not isinstance(side.scenario, EvaluationConfig if matchup.evaluates else InferenceConfig):
                raise Unsupported("A gate needs scenario=inference on both sides, or scenario=evaluation on both.")
    refusals = [[f"The {name}: {s.refusal}" for name, s in m.sides.items() if s.refusal] for m in matchups]
    if all(refusals):
        raise Unsupported(refusals[0][0])
    scenarios = [scenario for matchup in matchups for scenario in matchup.scenarios]
    for name in criteria.scores:
        if not any(_gives(side, name) for matchup in matchups for side in matchup.sides.values()):
            raise ConfigError(f"{name} needs {what_gives(name)}. Set that, or leave the score out.")
    for name in criteria.costs:
        metric = definition(name)
        if name.startswith("efficiency."):
            raise ConfigError(
                f"A gate does not measure {name}, which follows from a call's time. Judge forward.latency, "
                "generate.ttft or generate.itl."
            )
        if metric.method and not any(s.latency and s.method == metric.method for s in scenarios):
            raise ConfigError(
                f"--metric {name} needs scenario.method={metric.method} and scenario.latency=true. Set those, or "
                "gate both kinds of call with -m scenario.method=forward,generate."
            )
        if metric.unit == "B" and not any(scenario.memory for scenario in scenarios):
            raise ConfigError(f"--metric {name} needs scenario.memory=true. Set it, or leave the metric out.")


def notices(experiment: Experiment) -> Iterator[Notice]:
    yield from experiment.notices
    for key in experiment.scenario.changed():
        if key in ("trials", "iterations", "duration"):
            yield not_applicable(f"scenario.{key}", "a gate measures until its verdict is clear or --budget ends")
        if key == "profile":
            yield not_applicable("scenario.profile", "a gate takes no profile; an ordinary run does")
    if experiment.resume:
        yield not_applicable("resume", "a gate always measures afresh")
    for entry in (getattr(experiment.launcher, "env", {}).get("PYTHONPATH") or "").split(os.pathsep):
        if entry and not os.path.exists(entry):
            message = f"{entry} in launcher.env.PYTHONPATH does not exist, so no code came from it. Check the path."
            yield Notice(code="missing_path", message=message)

"""The points of a gate, checked before any of them runs."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from steadybench.analysis.metrics import definition
from steadybench.config.experiment import Experiment
from steadybench.config.launcher import ProcessConfig
from steadybench.config.scenario import InferenceConfig
from steadybench.config.schema import not_applicable
from steadybench.errors import ConfigError, Unsupported
from steadybench.gating.criteria import Criteria
from steadybench.launchers.interpreter import devices_of
from steadybench.result import Notice


@dataclass
class Matchup:
    label: str
    sides: dict[str, Experiment]

    @property
    def scenarios(self) -> list[InferenceConfig]:
        return [side.scenario for side in self.sides.values() if isinstance(side.scenario, InferenceConfig)]

    def why_apart(self) -> str:
        """On a GPU, some options would react to the other side's worker."""
        for side in self.sides.values():
            if devices_of(side) == ["cpu"]:
                continue
            if getattr(side.launcher, "device_isolation", False):
                return "launcher.device_isolation allows no second process on the GPU"
            if getattr(side.backend, "device_map", None) in ("auto", "balanced", "balanced_low_0", "sequential"):
                return "backend.device_map would place the second model by the memory that the first left"
        return ""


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
            if not isinstance(side.scenario, InferenceConfig):
                raise Unsupported(f"A gate cannot run scenario={side.scenario.name}. Use scenario=inference.")
    refusals = [[f"The {name}: {s.refusal}" for name, s in m.sides.items() if s.refusal] for m in matchups]
    if all(refusals):
        raise Unsupported(refusals[0][0])
    scenarios = [scenario for matchup in matchups for scenario in matchup.scenarios]
    for name in criteria.named:
        metric = definition(name)
        if metric.method and not any(s.latency and s.method == metric.method for s in scenarios):
            raise ConfigError(
                f"--metric {name} needs scenario.method={metric.method} and scenario.latency=true. Set those, or "
                "gate both kinds of call with -m scenario.method=forward,generate."
            )
        if metric.unit == "B" and not any(scenario.memory for scenario in scenarios):
            raise ConfigError(f"--metric {name} needs scenario.memory=true. Set it, or leave the metric out.")


def notices(experiment: Experiment) -> Iterator[Notice]:
    yield from experiment.notices
    for key in experiment.scenario.changed("trials", "iterations", "duration"):
        yield not_applicable(f"scenario.{key}", "a gate measures until its verdict is clear or --budget ends")
    if experiment.resume:
        yield not_applicable("resume", "a gate always measures afresh")
    for entry in (getattr(experiment.launcher, "env", {}).get("PYTHONPATH") or "").split(os.pathsep):
        if entry and not os.path.exists(entry):
            message = f"{entry} in launcher.env.PYTHONPATH does not exist, so no code came from it. Check the path."
            yield Notice(code="missing_path", message=message)

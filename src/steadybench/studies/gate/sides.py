"""The points of a gate, checked before any of them runs."""

import os
from collections.abc import Iterator, Sequence

from steadybench.analysis.verdicts.criteria import Criteria, what_gives
from steadybench.config.experiment import Experiment
from steadybench.config.launcher import ProcessConfig
from steadybench.config.offer import offer_of
from steadybench.config.schema import not_applicable
from steadybench.core.errors import ConfigError, Unsupported
from steadybench.core.metrics import definition
from steadybench.core.result import Notice


class Matchup:
    def __init__(self, label: str, sides: dict[str, Experiment]) -> None:
        self.label, self.sides = label, sides
        self.offers = {name: offer_of(side.scenario, side) for name, side in sides.items()}
        self.scored_by = max(offer.scored_by for offer in self.offers.values())
        self.stand_in = any(offer.stand_in for offer in self.offers.values())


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
        if len({offer.stand_in for offer in matchup.offers.values()}) > 1:
            scenarios = " on both sides, or ".join(f"scenario={side.scenario.name}" for side in matchup.sides.values())
            raise Unsupported(f"A gate needs {scenarios} on both.")
    refusals = [[f"The {name}: {s.refusal}" for name, s in m.sides.items() if s.refusal] for m in matchups]
    if all(refusals):
        raise Unsupported(refusals[0][0])
    offers = [offer for matchup in matchups for offer in matchup.offers.values()]
    for name in criteria.scores:
        if not any(name in offer.scores for offer in offers):
            raise ConfigError(f"{name} needs {what_gives(name)}. Set that, or leave the score out.")
    for name in criteria.costs:
        metric = definition(name)
        if name.startswith("efficiency.") and not any(offer.method and offer.work for offer in offers):
            raise ConfigError(f"--metric {name} needs scenario.latency and scenario.efficiency. Set both to true.")
        if metric.method and not any(offer.method == metric.method for offer in offers):
            raise ConfigError(
                f"--metric {name} needs scenario.method={metric.method} and scenario.latency=true. Set those, or "
                "gate both kinds of call with -m scenario.method=forward,generate."
            )
        if metric.unit == "B" and not any(offer.memory for offer in offers):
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
    for entry in (experiment.launcher.env.get("PYTHONPATH") or "").split(os.pathsep):
        if entry and not os.path.exists(entry):
            message = f"{entry} in launcher.env.PYTHONPATH does not exist, so no code came from it. Check the path."
            yield Notice(code="missing_path", message=message)

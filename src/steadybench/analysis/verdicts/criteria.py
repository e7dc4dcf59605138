"""Which metrics are judged, and how much worse each may get."""

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Self

from steadybench.config.offer import DRIFT
from steadybench.core.errors import ConfigError, suggest
from steadybench.core.metrics import METRICS, SHARES, definition, is_score
from steadybench.core.result import Metric

_TIMES = [row.name for row in METRICS.values() if row.gated and row.unit == "s"]
_OTHERS = [row.name for row in METRICS.values() if row.gated and row.unit != "s"]
# Distances from the float32 model. The baseline's are often 0, and no share of that allows anything.
DISTANCES = ("quality.kl", "quality.output_error")


def percentage(text: str, flag: str) -> float:
    """`5%` or `0.05`. A bare `5` is refused, because read as 500% it would pass everything."""
    share = _number(text, "%")
    if not 0 < share < (math.inf if text.endswith("%") else 1):
        raise ConfigError(f"{flag} is not valid. Give a percentage above zero with its sign, such as 5%.")
    return share


def what_gives(score: str) -> str:
    if score in DRIFT:
        return "scenario.drift=true, and a model with such outputs"
    return f"scenario=evaluation with {score.removeprefix('quality.')} among scenario.metrics"


def _number(text: str, suffix: str) -> float:
    """With the suffix it counts hundredths. NaN if it is no number."""
    try:
        return float(text.removesuffix(suffix)) / (100 if text.endswith(suffix) else 1)
    except ValueError:
        return math.nan


def _bound(text: str, flag: str) -> tuple[str, float]:
    name, _, given = text.partition("=")
    scores, value = list(filter(is_score, METRICS)), _number(given, "%")
    if name not in scores:
        raise ConfigError(f"{flag} {name} is not a score. {suggest(name, scores, 'scores')}")
    if definition(name).higher_is_better != (flag == "--floor"):
        better, other = ("lower", "--ceiling") if flag == "--floor" else ("higher", "--floor")
        raise ConfigError(f"{flag} does not fit {name}, where {better} is better. Use {other}.")
    if not math.isfinite(value) or (name in SHARES and not 0 <= value <= 1):
        example = "0.9 or 90%" if name in SHARES else "0.5"
        raise ConfigError(f"{flag} {text} is not valid. Give the score after =, such as {name}={example}.")
    return name, value


@dataclass
class Criteria:
    threshold: float = 0.05
    named: dict[str, float] = field(default_factory=dict)  # when there are any, only these are judged
    points: dict[str, float] = field(default_factory=dict)  # losses allowed in a score's own unit, not as its share
    bounds: dict[str, float] = field(default_factory=dict)  # floors and ceilings, judged beside all else

    @classmethod
    def parse(
        cls, threshold: str, metrics: Sequence[str], floors: Sequence[str] = (), ceilings: Sequence[str] = ()
    ) -> Self:
        criteria = cls(percentage(threshold, f"--threshold {threshold}"))
        for text in metrics:
            name, equals, own = text.partition("=")
            criteria.points.pop(name, None)
            if name in SHARES and own.endswith("pt"):
                criteria.named[name] = criteria.points[name] = _number(own, "pt")
                if not 0 < criteria.points[name] < 1:
                    raise ConfigError(f"--metric {text} is not valid. Give points above 0 and below 100, such as 2pt.")
            else:
                criteria.named[name] = percentage(own, f"--metric {text}") if equals else criteria.threshold
        for flag, texts in (("--floor", floors), ("--ceiling", ceilings)):
            criteria.bounds |= dict(_bound(text, flag) for text in texts)
        for name, share in criteria.named.items():
            if share >= 1 and definition(name).higher_is_better:
                raise ConfigError(f"{name} cannot fall by {share:.0%}. Give it a threshold below 100%.")
        return criteria

    def require_known(self, others: Iterable[str] = ()) -> None:
        known = dict.fromkeys([*METRICS, *others])
        for name in self.named:
            if name not in known:
                raise ConfigError(f"--metric {name} is not a metric. {suggest(name, known, 'metrics')}")
            if unfit := definition(name).unfit:
                raise ConfigError(f"--metric {name} cannot be judged: {unfit}.")

    @property
    def scores(self) -> list[str]:
        """The scores that were asked for by name."""
        return list(dict.fromkeys(filter(is_score, [*self.named, *self.bounds])))

    @property
    def costs(self) -> list[str]:
        """The other metrics that were: times and memory."""
        return [name for name in self.named if not is_score(name)]

    def threshold_of(self, name: str) -> float:
        return self.named.get(name, self.threshold)

    def chosen(self, sides: Collection[dict[str, Metric]], methods: Collection[str | None]) -> list[str]:
        """The costs to judge at a point. One that only one side has is among them, so that it cannot pass."""
        if self.named:
            return [name for name in self.costs if definition(name).method in (None, *methods)]

        def measured(name: str) -> bool:
            return any(metrics.get(name, {}).get("value") is not None for metrics in sides)

        times = list(filter(measured, _TIMES)) or list(filter(measured, ["generate.latency", "serve.latency"]))
        return [*times, *filter(measured, _OTHERS)]


def why_unmeasured(name: str, sides: dict[str, dict[str, Metric]]) -> str | None:
    lacking = [side for side, metrics in sides.items() if metrics.get(name, {}).get("value") is None]
    if not lacking:
        return None
    cause = sides[lacking[0]].get(name, {}).get("unavailable", "it was not measured")
    return f"It is unavailable for the {' and the '.join(lacking)}, because {cause}."


def why_unlike(name: str, starts: Sequence[str | None]) -> str | None:
    """`starts` are the start methods of the two sides."""
    if name != "memory.peak" or starts[0] == starts[1]:
        return None
    return (
        f"The workers were started differently ({starts[0]} and {starts[1]}), which changes their resident "
        "memory. Give both sides launcher.start_method=spawn."
    )

"""Which metrics are judged, and how much worse each may get."""

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Self

from steadybench.analysis.metrics import METRICS, definition
from steadybench.errors import ConfigError, suggest
from steadybench.result import Metric

_MEMORY = ("memory.weights", "memory.working", "memory.peak", "memory.device_peak")
_TIMES = ("forward.latency", "generate.ttft", "generate.itl")


def percentage(text: str, flag: str) -> float:
    """`5%` or `0.05`. A bare `5` is refused, because read as 500% it would pass everything."""
    try:
        share = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    except ValueError:
        share = math.nan
    if not 0 < share < (math.inf if text.endswith("%") else 1):
        raise ConfigError(f"{flag} is not valid. Give a percentage above zero with its sign, such as 5%.")
    return share


@dataclass
class Criteria:
    threshold: float = 0.05
    named: dict[str, float] = field(default_factory=dict)  # when there are any, only these are judged

    @classmethod
    def parse(cls, threshold: str, metrics: Sequence[str]) -> Self:
        criteria = cls(percentage(threshold, f"--threshold {threshold}"))
        for text in metrics:
            name, equals, own = text.partition("=")
            criteria.named[name] = percentage(own, f"--metric {text}") if equals else criteria.threshold
        for name, share in criteria.named.items():
            if share >= 1 and definition(name).higher_is_better:
                raise ConfigError(f"{name} cannot fall by {share:.0%}. Give it a threshold below 100%.")
        return criteria

    def require_known(self, others: Iterable[str] = ()) -> None:
        known = dict.fromkeys([*METRICS, *others])
        for name in self.named:
            if name not in known:
                raise ConfigError(f"--metric {name} is not a metric. {suggest(name, known, 'metrics')}")

    def threshold_of(self, name: str) -> float:
        return self.named.get(name, self.threshold)

    def chosen(self, sides: Collection[dict[str, Metric]], methods: Collection[str | None]) -> list[str]:
        """The metrics to judge at a point. One that only one side has is among them, so that it cannot pass."""
        if self.named:
            return [name for name in self.named if definition(name).method in (None, *methods)]

        def measured(name: str) -> bool:
            return any(metrics.get(name, {}).get("value") is not None for metrics in sides)

        times = list(filter(measured, _TIMES)) or list(filter(measured, ["generate.latency"]))
        return [*times, *filter(measured, _MEMORY)]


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

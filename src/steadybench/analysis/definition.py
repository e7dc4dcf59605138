"""What a metric is."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from steadybench.core.result import Call, Rank


@dataclass(frozen=True)
class Definition:
    label: str
    unit: str
    samples: Callable[[list[Rank]], Sequence[float]]  # of one trial
    method: str | None = None  # the only kind of call that has it
    higher_is_better: bool = False


def slowest_calls(ranks: list[Rank]) -> list[Call]:
    """A call takes as long as its slowest rank."""
    return [max(calls, key=lambda call: call["latency"]) for calls in zip(*(r["calls"] for r in ranks), strict=True)]

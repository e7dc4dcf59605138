"""Many results side by side: a small row for each, the keys that vary, and which differences are noise."""

import json
import math
import sys
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeVar

from steadybench.config.experiment import GROUPS, flatten
from steadybench.core import stats
from steadybench.core.result import LATENCIES, Metric, Notice, Result

# Two runs of one point differ by about this much, and one trial cannot show how much.
SINGLE_TRIAL_NOISE = 0.20

Key = TypeVar("Key")
Item = TypeVar("Item")


def grouped(keyed: Iterable[tuple[Key, Item]]) -> dict[Key, list[Item]]:
    groups: dict[Key, list[Item]] = {}
    for key, item in keyed:
        groups.setdefault(key, []).append(item)
    return groups


def latency_metric(result: Result) -> str:
    return next((name for name in LATENCIES if name in result.metrics), "forward.latency")


def work_of(result: Result) -> Hashable:
    """Equal for two results when one timed call takes the same inputs and gives as many tokens, whatever the model.

    Of the user's own code only a module's batch size is known, so its other arguments count as ways to do one job.
    """
    ran = [result.effective.get(key) for key in ("method", "input_shapes", "new_tokens", "inputs")]
    sequences = next((rank["first_call"].get("sequences") for t in result.trials for rank in t["ranks"]), None)
    return sys.intern(json.dumps([*ran, sequences, result.settings.get("scenario.inputs")], sort_keys=True))


class Figure(NamedTuple):
    """A metric that has a value, and how far to trust it."""

    value: float
    unit: str
    bounds: tuple[float, float] | None  # the 95% interval if it has one, or else where most samples lie
    usual: tuple[float, float]  # the 10th and the 90th percentile, or the value where samples are few
    trials: tuple[float, ...]  # each trial's value, if there were several

    @classmethod
    def of(cls, metric: Metric) -> Self | None:
        if (value := metric.get("value")) is None:
            return None
        usual = metric.get("p10", value), metric.get("p90", value)
        bounds = usual if "p10" in metric else (metric["min"], metric["max"]) if "min" in metric else None
        if interval := metric.get("interval"):
            bounds = interval[0], interval[1]
        trials = metric.get("trial_values", ())
        return cls(value, sys.intern(metric["unit"]), bounds, usual, tuple(trials) if len(trials) > 1 else ())

    @property
    def span(self) -> tuple[float, float] | None:
        """The bounds, if they lie far enough apart to be worth showing."""
        return self.bounds if self.bounds and self.bounds[1] > 1.001 * self.bounds[0] else None

    @property
    def digits(self) -> int:
        return 2 if self.bounds and self.bounds[1] - self.bounds[0] > 0.2 * self.value else 3

    def shared_by(self, samples: int) -> "Figure":
        usual, trials = (self.usual[0] / samples, self.usual[1] / samples), tuple(t / samples for t in self.trials)
        return Figure(self.value / samples, self.unit, None, usual, trials)


@lru_cache(maxsize=256)
def _shared(text: str) -> Any:
    """Most rows of a sweep have the same defaults, so they hold one copy."""
    return json.loads(text)


@dataclass(slots=True)
class Row:
    """What a table needs of a result, without its samples."""

    path: Path | None
    status: str
    error: str | None
    settings: dict[str, Any]
    defaults: dict[str, Any]
    values: dict[str, float | None]
    units: dict[str, str]
    latency: Figure | None
    warnings: list[Notice]
    start_method: str | None

    @classmethod
    def of(cls, result: Result) -> Self:
        config = flatten({name: result.config.get(name, {}) for name in GROUPS})
        defaults = {key: value for key, value in config.items() if key not in result.settings}
        return cls(
            path=result.path,
            status=result.status,
            error=result.error["message"] if result.error else None,
            settings={_shared(json.dumps(key)): value for key, value in result.settings.items()},
            defaults=_shared(json.dumps(defaults)),
            values={_shared(json.dumps(name)): metric["value"] for name, metric in result.metrics.items()},
            units=_shared(json.dumps({name: metric["unit"] for name, metric in result.metrics.items()})),
            latency=Figure.of(result.metrics.get(latency_metric(result), {})),
            warnings=result.warnings,
            start_method=result.effective.get("start_method"),
        )

    def setting(self, key: str) -> Any:
        return self.settings.get(key, self.defaults.get(key))

    @property
    def model(self) -> str:
        return str(self.setting("model.name_or_path") or self.setting("model.factory") or self.setting("model.name"))


def varying_keys(rows: list[Row]) -> list[str]:
    """The settings that differ between rows, less those that only follow from a group's choice or repeat a key."""
    keys = sorted({key for row in rows for key in row.settings}, key=lambda key: (not key.endswith(".name"), key))
    kept: list[str] = []
    for key in keys:
        choice = f"{key.partition('.')[0]}.name"
        pairs = {(key != choice and str(row.setting(choice)), json.dumps(row.setting(key))) for row in rows}
        follows_choice = len(pairs) == len({name for name, _ in pairs})
        repeats = key == "quantization.torch_dtype" and "backend.torch_dtype" in kept
        if not follows_choice and not (
            repeats and all(key not in r.settings or r.setting("backend.torch_dtype") for r in rows)
        ):
            kept.append(key)
    return kept


def within_noise(a: Figure, b: Figure) -> bool:
    """Whether two latencies cannot be told apart."""
    if a.trials and b.trials:
        low, high = stats.difference_interval([*map(math.log, a.trials)], [*map(math.log, b.trials)])
        return low <= 0 <= high
    fast, slow = sorted((a, b), key=lambda figure: figure.value)
    return fast.usual[1] >= slow.usual[0] or slow.value <= fast.value * (1 + SINGLE_TRIAL_NOISE)


def places(rows: list[Row]) -> dict[int, tuple[int, bool]]:
    """Row index → its place by latency, and whether it shares that place with rows within noise of it."""
    timed = {index: row.latency for index, row in enumerate(rows) if row.latency}
    groups: list[list[int]] = []
    for index in sorted(timed, key=lambda index: timed[index].value):
        if groups and within_noise(timed[groups[-1][0]], timed[index]):
            groups[-1].append(index)
        else:
            groups.append([index])
    return {index: (place, len(group) > 1) for place, group in enumerate(groups, 1) for index in group}

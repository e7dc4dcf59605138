"""Many results side by side: a small row for each, the keys that vary, and which differences are noise."""

import json
import math
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, Self

from steadybench.config.experiment import GROUPS, flatten
from steadybench.core import stats
from steadybench.core.result import Metric, Notice, Result

# Two runs of one point differ by about this much, and one trial cannot show how much.
SINGLE_TRIAL_NOISE = 0.20


def latency_metric(result: Result) -> str:
    return "generate.latency" if "generate.latency" in result.metrics else "forward.latency"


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
    latency: Metric
    warnings: list[Notice]
    start_method: str | None

    @classmethod
    def of(cls, result: Result) -> Self:
        config = flatten({name: result.config.get(name, {}) for name in GROUPS})
        defaults = {key: value for key, value in config.items() if key not in result.settings}
        latency = result.metrics.get(latency_metric(result), {})
        return cls(
            path=result.path,
            status=result.status,
            error=result.error["message"] if result.error else None,
            settings={_shared(json.dumps(key)): value for key, value in result.settings.items()},
            defaults=_shared(json.dumps(defaults)),
            values={_shared(json.dumps(name)): metric["value"] for name, metric in result.metrics.items()},
            units=_shared(json.dumps({name: metric["unit"] for name, metric in result.metrics.items()})),
            latency={
                key: latency[key] for key in ("value", "p10", "p90", "interval", "trial_values") if key in latency
            },
            warnings=result.warnings,
            start_method=result.effective.get("start_method"),
        )

    def setting(self, key: str) -> Any:
        return self.settings.get(key, self.defaults.get(key))


def varying_keys(rows: list[Row]) -> list[str]:
    """The settings that differ between rows, less those that only follow from a group's choice or repeat a key."""
    keys = sorted({key for row in rows for key in row.settings}, key=lambda key: (not key.endswith(".name"), key))
    kept: list[str] = []
    for key in keys:
        choice = f"{key.partition('.')[0]}.name"
        pairs = {(row.setting(choice) if key != choice else None, json.dumps(row.setting(key))) for row in rows}
        follows_choice = len(pairs) == len({name for name, _ in pairs})
        repeats = key == "quantization.torch_dtype" and "backend.torch_dtype" in kept
        if not follows_choice and not (
            repeats and all(key not in r.settings or r.setting("backend.torch_dtype") for r in rows)
        ):
            kept.append(key)
    return kept


def within_noise(a: Metric, b: Metric) -> bool:
    """Whether two latencies cannot be told apart."""
    if "trial_values" in a and "trial_values" in b:
        before, after = ([math.log(value) for value in metric["trial_values"]] for metric in (a, b))
        low, high = stats.difference_interval(before, after)
        return low <= 0 <= high
    fast, slow = sorted((a, b), key=lambda metric: metric["value"])
    overlap = fast.get("p90", fast["value"]) >= slow.get("p10", slow["value"])
    return bool(overlap or slow["value"] <= fast["value"] * (1 + SINGLE_TRIAL_NOISE))


def places(rows: list[Row]) -> dict[int, tuple[int, bool]]:
    """Row index → its place by latency, and whether it shares that place with rows within noise of it."""
    timed = sorted(
        (i for i, row in enumerate(rows) if row.latency.get("value")), key=lambda i: rows[i].latency["value"]
    )
    groups: list[list[int]] = []
    for index in timed:
        if groups and within_noise(rows[groups[-1][0]].latency, rows[index].latency):
            groups[-1].append(index)
        else:
            groups.append([index])
    return {index: (place, len(group) > 1) for place, group in enumerate(groups, 1) for index in group}

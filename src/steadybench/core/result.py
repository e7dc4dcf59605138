"""The versioned record of a point: trial → rank → call → token. Seconds and bytes throughout.

The inner records are plain JSON maps, so a field that this release does not know survives reading and writing.
"""

from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, NotRequired, Self, TypedDict

from steadybench.core.errors import StoreError

SCHEMA_VERSION = 1
STATUSES = ("ok", "unsupported", "out_of_memory", "timeout", "crashed", "error")

Metric = dict[str, Any]


class Notice(TypedDict):
    """A warning: what was seen, and what to do."""

    code: str
    message: str


class Call(TypedDict):
    latency: float
    new_tokens: NotRequired[int]  # of one sequence, counted from the output
    sequences: NotRequired[int]
    token_times: NotRequired[list[float]]  # from the start of the call to each new token


class CpuUse(TypedDict):
    """What the cores did while the timed calls ran. All but `cores` are seconds; None is unknown."""

    cores: int
    wall: float
    own: float
    busy: float | None
    stolen: float | None
    throttled: float | None


class Rank(TypedDict):
    """All that one process recorded."""

    rank: int
    method: str
    batch_size: int
    load: float
    first_call: Call
    warmup: list[float]
    steady: bool | None  # None when the number of warm-up calls was fixed
    calls: list[Call]
    cpu: CpuUse | None
    memory: dict[str, list[int]]
    unavailable: dict[str, str]  # metric name → why
    timings: dict[str, float]  # a backend's one-off times, by metric name
    resolved: dict[str, Any]  # the backend keys that were left to be inferred
    effective: dict[str, Any]
    environment: dict[str, Any]
    warnings: list[Notice]
    work: NotRequired[dict[str, Any]]  # the operations and bytes of a call, and the machine's limits
    quality: NotRequired[dict[str, Any]]  # scores, and what each example added to them
    turns: NotRequired[dict[str, Any]]  # of calls made in turns with another process: the pair, and a turn's calls
    profile: NotRequired[dict[str, Any]]  # the costliest operators, and where the trace is


class Trial(TypedDict):
    status: str
    error: str | None
    started_at: str
    seconds: float
    start_method: str
    ranks: list[Rank]


@dataclass(kw_only=True)
class Result:
    """One point, as in `result.json`. `path` is the file that it was read from or written to."""

    schema_version: int = SCHEMA_VERSION
    status: str
    error: dict[str, str] | None = None
    point: str = ""
    created_at: str = ""
    command: list[str] = field(default_factory=list)
    settings: dict[str, Any] = field(default_factory=dict)
    config: dict[str, Any]
    effective: dict[str, Any] = field(default_factory=dict)
    environment: dict[str, Any] = field(default_factory=dict)
    warnings: list[Notice] = field(default_factory=list)
    metrics: dict[str, Metric] = field(default_factory=dict)
    trials: list[Trial] = field(default_factory=list)
    path: Path | None = field(default=None, compare=False)

    @property
    def ok(self) -> bool:
        return self.status == "ok"

    def value(self, metric: str) -> float | None:
        """The headline figure of a metric; None if it is unavailable or was not measured."""
        value: float | None = self.metrics.get(metric, {}).get("value")
        return value

    def to_dict(self) -> dict[str, Any]:
        return {item.name: getattr(self, item.name) for item in fields(self) if item.name != "path"}

    @classmethod
    def from_dict(cls, data: Any, path: Path | None = None) -> Self:
        version = data.get("schema_version") if isinstance(data, dict) else None
        if not isinstance(version, int):
            raise StoreError("it is not a steadybench result: it has no schema_version")
        if version > SCHEMA_VERSION:
            raise StoreError(f"it has format version {version} and this release reads {SCHEMA_VERSION}; upgrade")
        shapes = {"status": str, "config": dict, "metrics": dict, "effective": dict, "warnings": list, "trials": list}
        for name, kind in shapes.items():
            if not isinstance(data.get(name), kind):
                raise StoreError(f"it is damaged: '{name}' is missing or malformed")
        if not all(isinstance(metric, dict) and "unit" in metric for metric in data["metrics"].values()):
            raise StoreError("it is damaged: a metric is malformed")
        return cls(**{item.name: data[item.name] for item in fields(cls) if item.name in data}, path=path)

    def __repr__(self) -> str:
        values = {name: metric["value"] for name, metric in self.metrics.items()}
        return f"Result(point={self.point!r}, status={self.status!r}, error={self.error!r}, metrics={values!r})"

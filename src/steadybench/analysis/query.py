"""A result as one flat record, and the filters and sort keys of `bench show`."""

import operator
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from steadybench.config import values
from steadybench.config.experiment import GROUPS, flatten
from steadybench.core.errors import ConfigError, suggest
from steadybench.core.metrics import METRICS
from steadybench.core.result import Result

Record = dict[str, Any]

_OPERATORS: dict[str, Callable[[Any, Any], bool]] = {
    "<=": operator.le,
    ">=": operator.ge,
    "!=": operator.ne,
    "==": operator.eq,
    "=": operator.eq,
    "<": operator.lt,
    ">": operator.gt,
}
_SECONDS = {"us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1.0, "min": 60.0}
_EITHER_METHOD = ("latency", "throughput")


def record(result: Result) -> Record:
    """Dotted keys for the config and for `effective`. A metric's name holds its value; `NAME.p90` and so on follow."""
    flat: Record = {"point": result.point, "status": result.status, "error": (result.error or {}).get("message")}
    flat |= {"name": result.config.get("name"), "created_at": result.created_at}
    config = flatten({name: result.config.get(name, {}) for name in GROUPS})
    flat |= {key: value for key, value in config.items() if not key.endswith("._target_")}
    for name, metric in result.metrics.items():
        flat[name] = metric["value"]
        flat |= {f"{name}.{key}": metric[key] for key in metric if key not in ("value", "interval", "trial_values")}
        flat |= dict(zip((f"{name}.low", f"{name}.high"), metric.get("interval", ()), strict=False))
    flat |= flatten(result.effective, "effective.")
    return flat | {"warnings": " ".join(notice["code"] for notice in result.warnings), "path": str(result.path)}


def lookup(flat: Record, key: str) -> Any:
    """`latency` and `throughput` stand for those of the point's method, and a group's name for its choice."""
    if key in _EITHER_METHOD:
        return flat.get(f"generate.{key}", flat.get(f"forward.{key}"))
    return flat.get(f"{key}.name" if key in GROUPS else key)


def require_known(key: str, seen: Iterable[str]) -> None:
    known = [*_EITHER_METHOD, *GROUPS, *METRICS, *seen]
    if key not in known:
        near = [name for name in dict.fromkeys(known) if name.rpartition(".")[2] == key]
        guess = f"Did you mean {near[0]}? " if near else suggest(key, known).partition("Valid")[0]
        raise ConfigError(f"No result has the key {key}. {guess}`bench show DIR --format csv` lists them all.")


def _higher_is_better(key: str) -> bool:
    """Of a metric, or of a figure beside it such as `NAME.p90`. A spread is better small."""
    name, _, figure = (key, "", "") if key in METRICS else key.rpartition(".")
    return key == "throughput" or (name in METRICS and METRICS[name].higher_is_better and figure != "stdev")


def sort_key(flat: Record, key: str) -> tuple[int, float, str]:
    """The best first: rates, shares and scores sort downward, all else upward. Rows without the key come last."""
    value = lookup(flat, key)
    if isinstance(value, int | float):
        return 0, -value if _higher_is_better(key) else value, ""
    return (2, 0, "") if value is None else (1, 0, str(value))


def _number(key: str, text: str) -> float | None:
    """A size for a memory key; for any other, a number that may have a unit of time or be a percentage."""
    number = re.fullmatch(r"(.+?)\s*(us|µs|ms|s|min|%)?", text)
    assert number
    try:
        if "memory" in key:
            return values.byte_count(text)
        return float(number[1]) / 100 if number[2] == "%" else float(number[1]) * _SECONDS[number[2] or "s"]
    except ValueError:
        return None


@dataclass(frozen=True)
class Condition:
    key: str
    sign: str
    wanted: str

    @classmethod
    def parse(cls, text: str) -> "Condition":
        match = re.fullmatch(r"\s*([\w.-]+)\s*(<=|>=|!=|==|=|<|>)\s*(.+?)\s*", text)
        if not match or (match[2][0] in "<>" and _number(match[1], match[3]) is None):
            raise ConfigError(
                f"--where {text} cannot be read. Write a key, a sign and a value, in quotes: "
                "'memory.peak<2GiB', 'latency<=50ms', 'quality.accuracy>=90%' or 'status=ok'."
            )
        return cls(*match.groups())

    def holds(self, flat: Record) -> bool:
        """A figure that was not measured is neither under nor over any limit."""
        value, number = lookup(flat, self.key), _number(self.key, self.wanted)
        if isinstance(value, int | float) and not isinstance(value, bool) and number is not None:
            return _OPERATORS[self.sign](value, number)
        if self.sign[0] in "<>":
            return False
        wanted = values.canonical_dtype(self.wanted) if self.key.endswith("dtype") else self.wanted
        return _OPERATORS[self.sign]("null" if value is None else str(value).lower(), wanted.lower())

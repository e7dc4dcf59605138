"""A result as one flat record, and the filters and sort keys of `bench show`."""

import math
import operator
import re
from collections.abc import Callable, Iterable
from typing import Any

from steadybench.config import values
from steadybench.config.experiment import GROUPS, flatten
from steadybench.core.errors import ConfigError, suggest
from steadybench.core.metrics import METRICS, Definition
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
_MISTYPED = {"=>": ">=", "=<": "<=", "<>": "!=", "=!": "!="}
_FIGURES = ("mean", "stdev", "min", "max", "p10", "p90", "p95", "p99", "low", "high")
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
        flat |= {f"{name}.{k}": v for k, v in metric.items() if k not in ("value", "interval", "trial_values")}
        flat |= dict(zip((f"{name}.low", f"{name}.high"), metric.get("interval", ()), strict=False))
    flat |= flatten(result.effective, "effective.")
    return flat | {"warnings": " ".join(notice["code"] for notice in result.warnings), "path": str(result.path)}


def lookup(flat: Record, key: str) -> Any:
    """`latency` and `throughput` stand for those of the point's method, and a group's name for its choice."""
    if key.partition(".")[0] in _EITHER_METHOD:
        return flat.get(f"generate.{key}", flat.get(f"forward.{key}"))
    return flat.get(f"{key}.name" if key in GROUPS else key)


def require_known(key: str, seen: Iterable[str]) -> None:
    known = [*_EITHER_METHOD, *GROUPS, *METRICS, *seen]
    known += [name.partition(".")[2] for name in known if re.match(r"(forward|generate)\.(latency|throughput)", name)]
    if key not in known:
        near = [name for name in dict.fromkeys(known) if name.rpartition(".")[2] == key]
        guess = f"Did you mean {near[0]}? " if near else suggest(key, known).partition("Valid")[0]
        raise ConfigError(f"No result has the key {key}. {guess}`bench show DIR --format csv` lists them all.")


def _metric(key: str) -> Definition | None:
    """The metric that a key names, or whose figure it names in the same unit, as `NAME.p90` does."""
    name, _, figure = key.rpartition(".")
    name = name if figure in _FIGURES else key
    return METRICS.get(f"forward.{name}" if name in _EITHER_METHOD else name)


def sort_key(flat: Record, key: str) -> tuple[int, float, str]:
    """The best first: rates, shares and scores sort downward, all else upward. Rows without the key come last."""
    value, metric = lookup(flat, key), _metric(key)
    if isinstance(value, int | float):
        downward = metric and metric.higher_is_better and not key.endswith(".stdev")  # a spread is better small
        return 0, -value if downward else value, ""
    return (2, 0, "") if value is None else (1, 0, str(value))


def _number(key: str, text: str) -> float | None:
    """A number, alone or with a unit that fits the key: of size, of time, or per cent."""
    metric = _metric(key)
    number = re.fullmatch(r"(.+?)\s*(us|µs|ms|s|min|%)?", text)
    assert number
    if metric and number[2] and (metric.unit == "s") != (number[2] in _SECONDS):
        return None
    try:
        if metric.unit == "B" if metric else "memory" in key:
            return values.byte_count(text)
        value = float(number[1]) / 100 if number[2] == "%" else float(number[1]) * _SECONDS[number[2] or "s"]
    except ValueError:
        return None
    return None if math.isnan(value) else value


class Condition:
    def __init__(self, text: str) -> None:
        match = re.fullmatch(r"\s*([\w.-]+)\s*([<>=!][<>=! ]*+)(.+?)\s*", text)
        key, sign, wanted = (match[1], match[2].replace(" ", ""), match[3]) if match else ("", "", "")
        if match and sign not in _OPERATORS:
            guess = f"Did you mean '{key}{_MISTYPED[sign]}{wanted}'? " if sign in _MISTYPED else ""
            raise ConfigError(f"--where {text}: {sign} is not a sign. {guess}Valid signs: < <= > >= = !=.")
        needs_number = sign.startswith(("<", ">")) or (_metric(key) and wanted.lower() != "null")
        if not match or (needs_number and _number(key, wanted) is None):
            raise ConfigError(
                f"--where {text} cannot be read. Write a key, a sign and a value in the key's unit, in quotes: "
                "'memory.peak<2GiB', 'latency<=50ms', 'quality.accuracy>=90%' or 'status=ok'."
            )
        self.key, self.sign, self.wanted = key, sign, wanted

    @property
    def limit(self) -> float | None:
        """The wanted number, in the metric's unit."""
        return _number(self.key, self.wanted)

    def holds(self, flat: Record) -> bool:
        """A figure that was not measured is neither under nor over any limit."""
        value, number = lookup(flat, self.key), self.limit
        if isinstance(value, int | float) and not isinstance(value, bool) and number is not None:
            return _OPERATORS[self.sign](value, number)
        if self.sign[0] in "<>":
            return False
        wanted = values.canonical_dtype(self.wanted) if self.key.endswith("dtype") else self.wanted
        return _OPERATORS[self.sign]("null" if value is None else str(value).lower(), wanted.lower())

"""Reading single values as people write them."""

import math
import re
import types
import typing
from collections.abc import Callable, Mapping
from typing import Any

from steadybench.core.errors import suggest

MOST_LAYERS = 2_000  # each is an object to build, even where it gets no weights

_BOOLEANS = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}
_DTYPES = {"fp32": "float32", "float": "float32", "fp16": "float16", "half": "float16", "bf16": "bfloat16"}
_NOUNS = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text",
    list: "a list, such as [a,b]",
    dict: "a map, such as {key:value}",
}


def coerce(value: Any, hint: Any) -> Any:
    """`value` as the annotated type. Raises ValueError with what was expected."""
    kinds = typing.get_args(hint) if typing.get_origin(hint) in (types.UnionType, typing.Union) else (hint,)
    if Any in kinds or (value is None and type(None) in kinds):
        return value
    kinds = tuple(kind for kind in kinds if kind is not type(None))
    for kind in kinds:
        try:
            return _as(value, kind)
        except (ValueError, KeyError, OverflowError):
            continue
    raise ValueError(f"It must be {' or '.join(_NOUNS[typing.get_origin(kind) or kind] for kind in kinds)}.")


def _as(value: Any, kind: Any) -> Any:
    origin = typing.get_origin(kind) or kind
    if origin is dict and isinstance(value, Mapping):
        return {str(key): coerce(item, typing.get_args(kind)[1]) for key, item in value.items()}
    if origin is list and isinstance(value, list | tuple):
        return [coerce(item, typing.get_args(kind)[0]) for item in value]
    if origin is bool:
        return _BOOLEANS[str(value).lower()]
    if isinstance(value, int | float | str) and not isinstance(value, bool):
        if origin is str:
            return str(value)
        if origin is float and math.isfinite(float(value)):
            return float(value)
        if origin is int and float(value).is_integer():
            return value if isinstance(value, int) else int(float(value))
    raise ValueError(value)


def map_at(data: Any, path: str) -> dict[str, Any]:
    """A map that is missing or is none gives an empty one: the dataclasses explain what is wrong with it."""
    for part in filter(None, path.split(".")):
        data = data.get(part) if isinstance(data, dict) else None
    return data if isinstance(data, dict) else {}


def one_of(*choices: str) -> Callable[[str], str]:
    """A parser that takes a choice in any letter case and returns it as listed."""
    by_lower = {choice.lower(): choice for choice in choices}

    def parse(value: str) -> str:
        if value.lower() not in by_lower:
            raise ValueError(suggest(value, choices))
        return by_lower[value.lower()]

    return parse


def distinct(parse: Callable[[Any], Any], advice: str) -> Callable[[list[Any]], list[Any]]:
    """A parser for a list, which drops repeats. An empty one is refused with `advice`."""
    return lambda items: list(dict.fromkeys(map(parse, rule(bool, advice)(items))))


def canonical_dtype(value: str) -> str:
    name = value.lower().removeprefix("torch.")
    return name if name in _DTYPES.values() else _DTYPES.get(name, value)


def dtype(*choices: str) -> Callable[[str], str]:
    """A parser for `float16`, `fp16`, `FP16`, `torch.float16` and the like."""
    pick = one_of(*choices)
    return lambda value: pick(canonical_dtype(value))


def rule(holds: Callable[[Any], object], advice: str) -> Callable[[Any], Any]:
    """A parser that changes nothing, and refuses with `advice` a value for which `holds` does not."""

    def parse(value: Any) -> Any:
        if not holds(value):
            raise ValueError(advice)
        return value

    return parse


def at_least(minimum: float) -> Callable[[Any], Any]:
    return rule(lambda value: value >= minimum, f"It must be {minimum} or more.")


def between(low: int, high: int) -> Callable[[Any], Any]:
    return rule(lambda value: low <= value <= high, f"It must be from {low} to {high}.")


positive = rule(lambda value: value > 0, "It must be above 0.")
share = rule(lambda value: 0 <= value < 1, "It is a share: 0 or more, and below 1.")
fraction = rule(lambda value: 0 < value <= 1, "It must be above 0, and 1 at most.")
layer_count = rule(lambda n: 1 <= n <= MOST_LAYERS, f"It must be 1 or more, and the limit is {MOST_LAYERS:,} layers.")


def within_layer_limit(settings: dict[str, Any]) -> dict[str, Any]:
    """For changes to a transformers config, where each architecture has its own name for the number."""
    for key, value in settings.items():
        if isinstance(value, dict):
            within_layer_limit(value)
        elif re.search(r"(^n_layer|_layers|^depth)$", key) and isinstance(value, int | float) and value > MOST_LAYERS:
            raise ValueError(f"Its {key} is {value:,}, and the limit is {MOST_LAYERS:,} layers.")
    return settings


def index_list(value: Any) -> list[int]:
    """Device or core numbers from `0`, `"0,1"`, `"0-3"` or a list."""
    indices: list[int] = []
    for part in value if isinstance(value, list | tuple) else str(value).split(","):
        match = re.fullmatch(r"(\d{1,4})(?:-(\d{1,4}))?", str(part).strip())
        if not match:
            raise ValueError("Give a number, a range such as 0-3, or a list such as [0,1].")
        indices += range(int(match[1]), int(match[2] or match[1]) + 1)
    if not indices or len(set(indices)) < len(indices):
        raise ValueError("Name at least one, and none twice.")
    return indices


def byte_count(value: Any) -> int:
    """Bytes from `2GiB`, `1.5 GB` or a plain number."""
    match = re.fullmatch(r"(\d{1,30}(?:\.\d+)?(?:e\+?\d\d?)?)\s*(?:([kmgt])(i)?)?b?", str(value).strip().lower())
    if not match:
        raise ValueError("Give a size such as 512MiB, 2GiB or 1.5GB, or a number of bytes.")
    step, steps = 1024 if match[3] else 1000, " kmgt".index(match[2] or " ")
    return round(float(match[1]) * math.pow(step, steps))

"""Checking `rope_scaling`. transformers only logs a wrong key or value in it, and goes on."""

from typing import Any

from steadybench.config.values import at_least, coerce, one_of, positive
from steadybench.core.errors import suggest

_ORIGINAL = "original_max_position_embeddings"
# For each type, the keys that it needs and those that it may have.
_TYPES = {
    "default": ((), ()),
    "linear": (("factor",), ()),
    "dynamic": (("factor",), ()),
    "yarn": (
        ("factor",),
        (_ORIGINAL, "attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate"),
    ),
    "longrope": (("short_factor", "long_factor"), (_ORIGINAL, "factor", "attention_factor")),
    "llama3": (("factor", "low_freq_factor", "high_freq_factor", _ORIGINAL), ()),
}
_KINDS: dict[str, Any] = {_ORIGINAL: int, "truncate": bool, "short_factor": list[float], "long_factor": list[float]}


def _value(key: str, given: Any) -> Any:
    try:
        value = coerce(given, _KINDS.get(key, float))
        for number in () if isinstance(value, bool) else value if isinstance(value, list) else [value]:
            (at_least(1) if key == "factor" else positive)(number)
    except ValueError as error:
        raise ValueError(f"Its {key} is wrong. {error}") from None
    return value


def rope_scaling(given: dict[str, Any]) -> dict[str, Any] | None:
    """With its type under `rope_type`, which older files call `type`."""
    settings = {key: value for key, value in given.items() if value is not None}
    if not settings:
        return None
    names = {str(settings.pop(key)) for key in ("rope_type", "type") if key in settings}
    if len(names) != 1:
        raise ValueError(f"It needs one rope_type: {', '.join(_TYPES)}.")
    name = one_of(*_TYPES)(names.pop())
    needed, optional = _TYPES[name]
    for key in settings:
        if key not in (*needed, *optional):
            raise ValueError(
                f"The type {name} has no key {key}. {suggest(key, ['rope_type', *needed, *optional], 'keys')}"
            )
    if missing := [key for key in needed if key not in settings]:
        raise ValueError(f"The type {name} needs {' and '.join(missing)} too.")
    checked = {key: _value(key, value) for key, value in settings.items()}
    if name == "llama3" and checked["high_freq_factor"] <= checked["low_freq_factor"]:
        raise ValueError("Its high_freq_factor must be above its low_freq_factor.")
    return {"rope_type": name, **checked}

"""Hydra's override grammar: reading overrides, writing them, and applying values to a composed config."""

import copy
import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import HydraException

from steadybench.compose.internals import MOST_DIGITS, MOST_LEVELS
from steadybench.compose.yaml_file import in_free_map, is_plain_integer, is_text_key, is_variable
from steadybench.config.experiment import GROUPS
from steadybench.core import redact
from steadybench.core.errors import ConfigError

_PLAIN = re.compile(r"[\w./@+:-]+", re.ASCII)
_IN_QUOTES = r"""'(?:\\.|[^'\\])*+'|"(?:\\.|[^"\\])*+\""""
TOGETHER, EXCLUDE = "together", "exclude"  # no keys of a config: they shape a sweep


def _quoted(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


def written(value: Any) -> str:
    """A Python value in the override grammar."""
    if value is None or isinstance(value, bool | int | float):
        return json.dumps(value)
    if isinstance(value, Mapping) and list(value) == [""]:  # a device map for the whole model; a key cannot be empty
        return written(value[""])
    if isinstance(value, Mapping):
        return "{" + ",".join(f"{key}:{written(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple | range):
        return "[" + ",".join(map(written, value)) + "]"
    text = os.fspath(value) if isinstance(value, os.PathLike) else str(value)
    is_keyword = text.lower() in ("true", "false", "null", "inf", "nan")
    return text if re.fullmatch(r"[A-Za-z/][\w./-]*", text, re.ASCII) and not is_keyword else _quoted(text)


def parse(parser: OverridesParser, line: str) -> Override:
    redact.remember_in_text(line)
    key, equals, value = line.partition("=")
    unquoted = re.sub(_IN_QUOTES, "", value)
    levels = accumulate((character in "[{(") - (character in "]})") for character in unquoted)
    if key.count(".") + max(levels, default=0) >= MOST_LEVELS:
        raise ConfigError(f"The override of {key[:80]} passes the limit of {MOST_LEVELS} levels of nesting.")
    if re.search(rf"(?<!\w)[\d_]{{{MOST_DIGITS + 1},}}+(?!\w)", f"{key}={unquoted}"):
        raise ConfigError(
            f"The override of {key[:80]} passes the limit of {MOST_DIGITS} digits for a number. Put text in quotes."
        )
    attempts = [f"{key}={value.upper()}" if key.lstrip("+") == "hydra.mode" else line]
    if equals and not re.search(r"""[\[\]{}'"]|^\w+\(""", value):
        # The grammar has no place for accents, `~`, `=` or parentheses outside quotes, and paths are full of them.
        attempts.append(f"{key}={','.join(p if _PLAIN.fullmatch(p) else _quoted(p) for p in value.split(','))}")
    problem = ""
    for attempt in attempts:
        try:
            return parser.parse_overrides([attempt])[0]
        except HydraException as error:
            problem = problem or str(error).splitlines()[0]
    shown = redact.scrub_override(line)
    if equals and in_free_map(key.split(".")):  # where a secret may stand under a mistyped name
        shown = f"{key}={redact.MASK}"
    if not equals:
        shown = redact.MASK if re.fullmatch(r"\w{16,}", line) and redact.looks_random(line) else shown
        raise ConfigError(
            f"'{shown}' is neither a command nor an override. An override is key=value, as in backend.model={shown}; "
            "`bench --help` lists the commands."
        )
    detail = "" if shown != line else f" ({problem})"
    raise ConfigError(f"The override {shown} cannot be read{detail}. Put odd text in quotes: \"{key}='text'\".")


def _parts(text: str) -> list[str]:
    """The pieces between those commas that no bracket or quote holds."""
    parts, level = [""], 0
    for token in re.findall(rf"{_IN_QUOTES}|\\?.", text, re.S):
        level += (token in "[{(") - (token in "]})")
        if token == "," and not level:
            parts.append("")
        else:
            parts[-1] += token
    return [part.strip() for part in parts if part.strip()]


def maps(override: Override) -> list[list[str]]:
    """`KEY={a:1,b:2},{a:3}` as the overrides in each of its maps, with their values as they were typed."""
    typed = _typed(override)
    wrapped = re.fullmatch(r"\[(.*)]|choice\((.*)\)", typed, re.S)
    parts = _parts((wrapped[1] or wrapped[2] or "") if wrapped else typed)
    if not parts or not all(part.startswith("{") for part in parts):
        name = override.key_or_group
        raise ConfigError(
            f"{name} takes maps of keys and their values. Write it in quotes, as '{name}={{KEY:1,OTHER:a}},{{KEY:2,"
            "OTHER:b}', or in a file as a list of maps.",
            name,
        )
    return [["=".join(map(str.strip, item.split(":", 1))) for item in _parts(part[1:-1])] for part in parts]


def apply(config: dict[str, Any], override: Override) -> None:
    """Like Hydra's own, except that a new key needs no `+`: the dataclasses refuse those that they do not know."""
    *parents, last = override.key_or_group.split(".")
    if last == "name" and len(parents) == 1 and parents[0] in GROUPS:
        raise ConfigError(f"{override.key_or_group} is only a label. To choose, use {parents[0]}={override.value()}.")
    node: Any = config
    for depth, part in enumerate(parents):
        if isinstance(node, list) and part.isdecimal() and int(part) < len(node):
            node = node[int(part)]
            continue
        if isinstance(node, dict) and node.get(part) is None:
            node[part] = {}
        node = node[part] if isinstance(node, dict) else None
        if not isinstance(node, dict | list):
            raise ConfigError(
                f"{'.'.join(parents[: depth + 1])} holds one value, so it has no key {last}. Set it whole."
            )
    if isinstance(node, list):
        if override.is_delete() or not last.isdecimal() or int(last) >= len(node):
            raise ConfigError(f"{'.'.join(parents)} is a list with no item {last}. Set it whole, as [a,b].")
        node[int(last)] = override.value()
    elif override.is_delete():
        if last not in node:
            raise ConfigError(f"~{override.key_or_group} removes a key that is not there. Check its spelling.")
        del node[last]
    else:
        _merge(node, last, _as_meant([*parents, last], override.value(), _typed(override)))


def _as_meant(keys: list[str], value: Any, typed: str) -> Any:
    """Hydra reads `1.10` as a number and `True` as a boolean, whatever their key."""
    if isinstance(value, dict):
        inner = {key: text.strip() for key, text in re.findall(r"([\w.-]+)\s*:(?=([^,}]*))", typed)}
        return {key: _as_meant([*keys, key], item, inner.get(key, str(item))) for key, item in value.items()}
    if type(value) is bool and is_variable(keys):
        return typed
    if type(value) in (int, float) and is_text_key(keys) and not is_plain_integer(typed):
        return typed
    return os.path.expanduser(value) if isinstance(value, str) and value.startswith("~/") else value


def _typed(override: Override) -> str:
    return str(override.input_line).partition("=")[2].strip()


def swept(override: Override) -> list[str]:
    """A sweep as one override for each of its values."""
    values, typed = list(override.sweep_string_iterator()), [text.strip() for text in _typed(override).split(",")]
    if is_text_key(override.key_or_group.split(".")) and len(typed) == len(values) and "(" not in typed[0]:
        values = typed
    return [f"{override.get_key_element()}={value}" for value in values]


def keys_set_by(override: Override) -> list[str]:
    """Its key, those above it, and those inside it if its value is a map."""
    key = override.key_or_group
    above = accumulate(key.split("."), lambda outer, inner: f"{outer}.{inner}")
    return [*above, *dotted_keys(None if override.is_sweep_override() else override.value(), f"{key}.")]


def dotted_keys(data: Any, prefix: str = "") -> Iterator[str]:
    """Every key in nested maps, those that hold maps included."""
    for key, value in data.items() if isinstance(data, Mapping) else ():
        yield f"{prefix}{key}"
        yield from dotted_keys(value, f"{prefix}{key}.")


def _merge(node: dict[str, Any], key: str, value: Any) -> None:
    if isinstance(value, dict) and isinstance(node.get(key), dict):
        for inner, item in value.items():
            _merge(node[key], inner, item)
    else:
        node[key] = value


def overridden(data: dict[str, Any], lines: Sequence[str]) -> dict[str, Any]:
    """A copy of plain data with `key=value` overrides applied. A sweep is refused."""
    parser, changed = OverridesParser.create(), copy.deepcopy(data)
    for line in lines:
        override = parse(parser, line)
        if override.is_sweep_override():
            raise ConfigError(
                f"{redact.scrub_override(line)} gives several values. Write a list as [a,b], and text with a comma "
                "in quotes."
            )
        apply(changed, override)
    return changed

"""Keeps secrets out of files, logs and messages.

A secret is known by the name of its key. Once its value has been seen, it is also removed from any text.
"""

import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

MASK = "<redacted>"

_SECRET_NAME = re.compile(
    r"(^|[_-])(token|secret|password|passwd|credentials?|authorization|(api|access|secret|private)[_-]?key)$", re.I
)
# Tokenizers call their special pieces tokens too.
_VOCABULARY_NAME = re.compile(r"^(bos|eos|unk|sep|pad|cls|mask|image|video|audio|word_delimiter|add_\w+)_token$")
# After `=` a comma leads to a sweep's next value; after `:` it leads to a map's next key.
_ASSIGNMENT = re.compile(r"""([\w-]+)['"]?\s*[=:]\s*(?=('[^']*'|"[^"]*"|(?<==)[^\s}\]]+|[^\s},\]]+))""")
_URL_PASSWORD = re.compile(r"://[^/\s:@]*:([^/\s@]+)@")
# Removing a shorter string from every text would garble words and numbers that only happen to contain it.
_SHORTEST = 6

_seen: set[str] = set()
_declared: set[str] = set()


def is_secret(key: str, value: object) -> bool:
    """`token: true` only says to use the saved login, so it is no secret."""
    if value is None or isinstance(value, bool | Mapping | list):
        return False
    if key in _declared:
        return True
    if key.endswith("_token") and re.fullmatch(r"\d{1,5}(,\d{1,5})*", str(value)):  # such as num_experts_per_token
        return False
    return bool(_SECRET_NAME.search(key)) and not _VOCABULARY_NAME.match(key)


def secrets_in(data: Any) -> Iterator[str]:
    """Every secret value in nested maps and lists."""
    if isinstance(data, Mapping):
        for key, value in data.items():
            yield from [str(value)] if is_secret(str(key), value) else secrets_in(value)
    elif isinstance(data, list | tuple):
        for item in data:
            yield from secrets_in(item)
    elif isinstance(data, str):
        yield from _URL_PASSWORD.findall(data)


def remember(data: Any) -> None:
    """Learn the secrets in a config, so that `scrub` removes them."""
    _seen.update(secret for secret in secrets_in(data) if len(secret) >= _SHORTEST and secret != MASK)


def declare(key: str, value: object) -> None:
    """Take a key for a secret, whatever its name suggests."""
    _declared.add(key)
    remember({key: value})


def remember_in_text(text: str) -> None:
    """Learn the secrets in an override or a YAML file that may never parse."""
    for key, value in _ASSIGNMENT.findall(text):
        if not value.startswith("$"):
            for part in value.split(","):
                remember({key: part.strip("'\"")})


def scrub(text: str) -> str:
    for secret in sorted(_seen, key=len, reverse=True):
        text = text.replace(secret, MASK)
    return text


def scrub_override(override: str) -> str:
    """An override as typed, without its secrets, however short they are."""
    for key, value in _ASSIGNMENT.findall(override):
        if is_secret(key, value) and value.lower() not in ("true", "false", "null") and not value.startswith("$"):
            override = re.sub(rf"({re.escape(key)}\s*[=:]\s*){re.escape(value.split(',')[0])}", rf"\1{MASK}", override)
    return scrub(override)


def scrubbed(data: Any) -> Any:
    """Nested data without the secrets that have been seen, wherever in its texts they stand."""
    if not _seen:
        return data
    if isinstance(data, Mapping):
        return {key: scrubbed(value) for key, value in data.items()}
    if isinstance(data, list | tuple):
        return [scrubbed(item) for item in data]
    return scrub(data) if isinstance(data, str) else data


def redacted(data: Any) -> Any:
    """A copy of a config that holds no secret, however short."""
    if isinstance(data, Mapping):
        return {key: MASK if is_secret(str(key), value) else redacted(value) for key, value in data.items()}
    if isinstance(data, list | tuple):
        return [redacted(item) for item in data]
    return scrub(data) if isinstance(data, str) else data


remember({name: os.environ.get(name) for name in ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN")})

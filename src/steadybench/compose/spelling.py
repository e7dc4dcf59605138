"""Values as their writer meant them, where YAML alone would read something else.

A typed key needs little of this, since its dataclass converts it. The maps that go to a library as they are have no
types, and there `do_sample: "false"` would be true.
"""

import os
import re
from collections.abc import Sequence
from pathlib import Path

import yaml

from steadybench.compose.yaml_file import TAG, Loader
from steadybench.config.values import canonical_dtype

_ARGUMENTS = re.compile(r"(?!model_config).*_(kwargs|configs?|scaling)|overrides")
_TEXT = re.compile(
    r"model|processor|(.*_)?(name|revision|(?<!per_)token|(sub)?dir|path|subfolder|variant|text|prompt|modules)"
)
_VARIABLES = ("env", "env_set")
_READ_FROM = re.compile(r"model|processor|path|python|.*_(path|files?|data)")
_NUMBERS = (f"{TAG}int", f"{TAG}float")
_UNQUOTED = Loader("")


def is_path_key(key: str) -> bool:
    """Whether a key of this name may hold a file or folder to read."""
    return bool(_READ_FROM.fullmatch(key))


def in_free_map(keys: Sequence[str]) -> bool:
    return any(key in (*_VARIABLES, "kwargs") or _ARGUMENTS.fullmatch(key) for key in keys)


def is_variable(keys: Sequence[str]) -> bool:
    """Whether this is the path of an environment variable, whose value is the text as typed, or null to remove it."""
    return len(keys) > 1 and keys[-2].lstrip("+") in _VARIABLES and keys[0] != "model"


def is_text_key(keys: Sequence[str]) -> bool:
    """Whether the value at this path is text even when it looks like a number: `1.10`, or the commit `0123e45`."""
    return is_variable(keys) or bool(_TEXT.fullmatch(keys[-1])) or tuple(keys) == ("backend", "version")


def is_plain_integer(text: str) -> bool:
    return bool(re.fullmatch(r"-?[1-9]\d*|0", text))


def _beside(text: str, folder: Path) -> str:
    """A path that leads nowhere from the working folder may lead somewhere from the config's."""
    there = os.path.join(folder, text)
    # Any other folder could be a namesake of a hub model.
    certain = text.startswith(".") or os.path.isfile(there) or os.path.isfile(os.path.join(there, "config.json"))
    return os.path.normpath(there) if certain and os.path.exists(there) and not os.path.exists(text) else text


def _scalar(node: yaml.ScalarNode, keys: tuple[str, ...], folder: Path) -> tuple[str, str]:
    """The tag and the text."""
    tag, text, key = node.tag, node.value, keys[-1]
    is_text = is_text_key(keys)
    if node.style == "!" or keys[0] == "defaults":
        return tag, text
    if is_variable(keys) and tag != f"{TAG}null":
        return f"{TAG}str", os.path.expanduser(text) if text.startswith("~/") else text
    if text == "None" and not node.style:
        return f"{TAG}null", text
    if any(map(_ARGUMENTS.fullmatch, keys[:-1])):
        if key.endswith("dtype"):
            return tag, canonical_dtype(text)
        unquoted = _UNQUOTED.resolve(yaml.ScalarNode, text, (True, False))
        if unquoted == f"{TAG}bool" or (unquoted in _NUMBERS and not is_text):
            tag = unquoted
    if (tag in _NUMBERS and is_text and not is_plain_integer(text)) or (tag == f"{TAG}bool" and keys == ("name",)):
        return f"{TAG}str", text
    if re.fullmatch(r"0\d+", text) and tag == f"{TAG}int":  # YAML 1.1 would take it for octal
        return tag, text.lstrip("0") or "0"
    if key == "factory" and ".py:" in text:
        file, _, name = text.rpartition(":")
        return tag, f"{_beside(file, folder)}:{name}"
    if text.startswith("~/") or (text.startswith("~") and is_path_key(key)):
        return tag, os.path.expanduser(text) if tag == f"{TAG}str" else text
    return tag, _beside(text, folder) if tag == f"{TAG}str" and text and is_path_key(key) else text


def as_meant(node: yaml.Node, folder: Path, keys: tuple[str, ...] = ()) -> yaml.Node:
    """A copy of a file's nodes. `folder` holds the file."""
    if isinstance(node, yaml.ScalarNode):
        return yaml.ScalarNode(*_scalar(node, keys, folder), node.start_mark)
    if isinstance(node, yaml.SequenceNode):
        return yaml.SequenceNode(node.tag, [as_meant(item, folder, keys) for item in node.value], node.start_mark)
    entries = []
    for key, value in node.value:
        path = (*keys, *str(key.value).split("."))  # the keys of `hydra.sweeper.params` are dotted
        if is_variable(path) and key.tag == f"{TAG}bool":
            key = yaml.ScalarNode(f"{TAG}str", key.value, key.start_mark)
        entries.append((key, as_meant(value, folder, path)))
    return yaml.MappingNode(node.tag, entries, node.start_mark)

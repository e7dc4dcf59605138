"""A YAML file → its nodes, within the limits. Every error names the file and the line."""

import codecs
import re
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from omegaconf._utils import get_yaml_loader

from steadybench.compose.expansion import MOST_BYTES, MOST_DIGITS, MOST_LEVELS, MOST_REFERENCES, MOST_VALUES
from steadybench.core.errors import ConfigError

TAG = "tag:yaml.org,2002:"
_LONGEST_REFERRING = 4096  # characters in a text that holds `${…}`, which OmegaConf parses slowly


def text_of(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MOST_BYTES + 1)
        if len(data) > MOST_BYTES:
            raise ConfigError(f"{path} is larger than {MOST_BYTES >> 20} MiB, the limit for a config. Check the path.")
        text = data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except OSError as error:
        raise ConfigError(f"{path} cannot be read: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise ConfigError(f"{path}, line {line}: this is not UTF-8 text. Save the file as UTF-8.") from None
    # YAML allows a tab after a key, before a comment and at the end of a line, and PyYAML does not.
    text = re.sub(r"(?<=:)\t++|(?<!\t)\t++(?= *+(?:#|\r?$))", " ", text, flags=re.M)
    # Text pasted from a web page has no-break spaces where YAML needs plain ones: in the indent and after a key.
    return re.sub(r"^[- \xa0]*+(?:[\w./ ]++:[ \xa0]+)?", lambda match: match[0].replace("\xa0", " "), text, flags=re.M)


class _PastLimit(yaml.MarkedYAMLError):
    pass


class _Size(NamedTuple):
    values: int = 0
    characters: int = 0
    references: int = 0


class Loader(get_yaml_loader()):  # type: ignore[misc]
    """OmegaConf's, which reads `1e-5` as a number and refuses a repeated key. It stops at the first limit passed."""

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._level = self._deepest = 0
        self._size = _Size()
        self._anchored: dict[str, tuple[_Size, int]] = {}

    def _count(self, event: Any, size: _Size, levels: int) -> None:
        self._size = total = _Size(*map(sum, zip(self._size, size, strict=True)))
        self._deepest = max(self._deepest, self._level + levels)
        for passed, limit in (
            (self._deepest > MOST_LEVELS, f"{MOST_LEVELS} levels of nesting"),
            (total.values > MOST_VALUES, f"{MOST_VALUES:,} keys and values, with aliases expanded"),
            (total.characters > MOST_BYTES, f"{MOST_BYTES >> 20} MiB, with aliases expanded"),
            (total.references > MOST_REFERENCES, f"{MOST_REFERENCES} uses of ${{…}}"),
        ):
            if passed:
                raise _PastLimit(problem=limit, problem_mark=event.start_mark)

    def compose_node(self, parent: Any, index: Any) -> Any:
        event = self.peek_event()
        if isinstance(event, yaml.AliasEvent):
            node = super().compose_node(parent, index)
            # An anchor that is still open holds its own alias, and so has no end.
            self._count(event, *self._anchored.get(str(event.anchor), (_Size(), MOST_LEVELS + 1)))
            return node
        text = getattr(event, "value", "")
        if "${" in text and len(text) > _LONGEST_REFERRING:
            limit = f"{_LONGEST_REFERRING:,} characters for a text with ${{…}}"
            raise _PastLimit(problem=limit, problem_mark=event.start_mark)
        if len(text) > MOST_DIGITS and not event.style and re.fullmatch(r"[-+]?(0x[\da-fA-F_]+|[\d_:]+)", text):
            raise _PastLimit(problem=f"{MOST_DIGITS} digits for a number", problem_mark=event.start_mark)
        if re.fullmatch(r"[“„‘].*[”“’]", text) and not event.style:  # noqa: RUF001
            raise yaml.MarkedYAMLError(problem="its quotes must be straight ones", problem_mark=event.start_mark)
        before, deepest_outside, self._deepest = self._size, self._deepest, 0
        self._count(event, _Size(1, len(text), text.count("${")), int(not isinstance(event, yaml.ScalarEvent)))
        self._level += 1
        node = super().compose_node(parent, index)
        self._level -= 1
        if event.anchor:
            size = _Size(*(now - then for now, then in zip(self._size, before, strict=True)))
            self._anchored[event.anchor] = size, self._deepest - self._level
        self._deepest = max(self._deepest, deepest_outside)
        if event.tag and isinstance(node, yaml.ScalarNode):
            node.style = "!"  # its type is stated, so nothing is guessed from its spelling
        return node


Loader.add_constructor(f"{TAG}binary", Loader.construct_undefined)  # a config is stored as JSON
Loader.add_constructor(f"{TAG}value", Loader.construct_yaml_str)  # a lone `=`


def _explained(path: Path, text: str, error: yaml.YAMLError) -> ConfigError:
    if isinstance(error, yaml.reader.ReaderError):
        line = text.count("\n", 0, error.position) + 1
        return ConfigError(f"{path}, line {line}: YAML has no place for the character {chr(error.character)!r}.")
    assert isinstance(error, yaml.MarkedYAMLError) and error.problem_mark
    place = f"{path}, line {error.problem_mark.line + 1}"
    if isinstance(error, _PastLimit):
        return ConfigError(f"{place}: the config passes the limit of {error.problem}. Make it smaller.")
    advice = ""
    if "double-quoted" in str(error.context) and "escape" in str(error.problem):
        advice = " Put a path with backslashes in single quotes."
    elif "\\t" in str(error.problem):
        advice = " Use spaces, not tabs."
    elif error.context_mark and error.context_mark.line != error.problem_mark.line:
        advice = f" It was found {error.context} that starts on line {error.context_mark.line + 1}."
    return ConfigError(f"{place}: this is not valid YAML: {error.problem}.{advice}")


@lru_cache(maxsize=256)
def root_of(path: Path, text: str) -> yaml.MappingNode:
    """Hydra asks for each file several times, hence the cache."""
    try:
        nodes = [node for node in yaml.compose_all(text, Loader) if node.tag != f"{TAG}null"]  # a stray `---` is none
    except yaml.YAMLError as error:
        raise _explained(path, text, error) from None
    if len(nodes) > 1:
        line = nodes[1].start_mark.line + 1
        raise ConfigError(f"{path}, line {line}: a second YAML document starts here. Keep one config in a file.")
    root = nodes[0] if nodes else yaml.MappingNode(f"{TAG}map", [])
    if not isinstance(root, yaml.MappingNode):
        found = "a list" if isinstance(root, yaml.SequenceNode) else "plain text"
        line = root.start_mark.line + 1
        raise ConfigError(f"{path}, line {line}: a config must hold a map of keys ('key: value'), and not {found}.")
    return root


def data_of(path: Path, root: yaml.Node) -> dict[str, Any]:
    loader = Loader("")
    try:
        data: dict[str, Any] = loader.construct_document(root)
    except yaml.YAMLError as error:
        raise _explained(path, "", error) from None
    except (ValueError, KeyError, AttributeError, TypeError):  # a value that is not what its tag says
        line = list(loader.recursive_objects)[-1].start_mark.line + 1
        raise ConfigError(f"{path}, line {line}: this value cannot be read. If it is text, put it in quotes.") from None
    return data


def place_of(path: Path, key: str) -> str | None:
    """`FILE, line N`, if the file sets this dotted key."""
    node: yaml.Node = root_of(path, text_of(path))
    while True:
        entries = node.value if isinstance(node, yaml.MappingNode) else []
        found = next((entry for entry in entries if f"{key}.".startswith(f"{entry[0].value}.")), None)
        if found is None:
            return None
        node, key = found[1], key[len(found[0].value) + 1 :]
        if not key:
            return f"{path}, line {found[0].start_mark.line + 1}"


def place_in_defaults(path: Path, name: str) -> str | None:
    """`FILE, line N`, if the file's `defaults` list names this config or choice."""
    lists = [value for key, value in root_of(path, text_of(path)).value if key.value == "defaults"]
    for entry in (entry for found in lists if isinstance(found, yaml.SequenceNode) for entry in found.value):
        named = entry.value[0][1] if isinstance(entry, yaml.MappingNode) else entry
        if str(named.value).rpartition("/")[2] == name:
            return f"{path}, line {entry.start_mark.line + 1}"
    return None

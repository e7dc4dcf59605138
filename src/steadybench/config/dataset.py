"""Where real examples come from."""

import codecs
import os
import re
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from steadybench.config.schema import Section, option
from steadybench.config.values import rule
from steadybench.core.errors import Unsupported

TABLE_SUFFIXES = (".csv", ".tsv", ".json", ".jsonl", ".ndjson", ".conll", ".iob", ".bio", ".txt")
_SLICE = re.compile(r"([\w.-]+)(?:\[(-?\d+%?)?:(-?\d+%?)?\])?")
_split = rule(
    lambda split: all(map(_SLICE.fullmatch, split.replace(" ", "").split("+"))),
    "Give a split such as validation, or a slice such as train[:200] or train[90%:].",
)
_label_map = rule(
    lambda given: all(isinstance(label, int | str) for label in given.values()),
    "Each label of the data goes to one label of the model: its name or its number.",
)


class Slice(NamedTuple):
    """One term of a split such as `train[:200]+test[-10%:]`."""

    split: str
    start: str | None
    stop: str | None

    def of(self, rows: int) -> slice:
        def edge(text: str | None) -> int | None:
            if text is None:
                return None
            if not text.endswith("%"):
                return int(text)
            percent = int(text[:-1])
            return max(0, round(percent * rows / 100) + (rows if percent < 0 else 0))

        return slice(edge(self.start), edge(self.stop))


def slices(split: str) -> list[Slice]:
    return [Slice(match[1], match[2], match[3]) for match in _SLICE.finditer(split.replace(" ", ""))]


def encoding_name(value: str) -> str:
    try:
        "a".encode(value)
    except LookupError:
        raise ValueError("Name a text encoding, such as utf-8, cp1252 or shift_jis.") from None
    name = codecs.lookup(value).name
    return "utf-8-sig" if name == "utf-8" else name


def one_character(value: str) -> str:
    value = "\t" if value.lower() in ("tab", "\\t") else value
    if len(value) != 1 or value in '"\r\n':
        raise ValueError("Give one character, or the word tab.")
    return value


def local_path(value: str) -> str:
    return os.path.expanduser(value).rstrip("/") or value


@dataclass(kw_only=True)
class DataKeys(Section):
    """The columns that hold the model's input. Usual names, such as `text` or `tokens`, are found without them."""

    primary: str | None = option(None, "The text, the words, the question or the image.")
    secondary: str | None = option(None, "The second text of a pair, or the context of a question.")


@dataclass(kw_only=True)
class DatasetConfig(Section):
    """A data set, as `datasets.load_dataset` names it."""

    prefix: ClassVar[str] = "scenario.dataset."
    lists = ("ref_keys",)

    path: str | None = option(None, "A hub name, a folder or one file.", local_path)
    name: str | None = option(None, "The subset, for a data set that has several.")
    revision: str | None = option(None, "A branch, tag or commit on the hub.")
    eval_split: str | None = option(
        None,
        "The split to score: the only one, else `validation`, else `test`. One file is `train`; `train[:200]` is a "
        "slice.",
        _split,
    )
    calibration_split: str | None = option(None, "The split that static quantization is calibrated on.", _split)
    data_keys: DataKeys = option(DataKeys, "The input columns; see below.")
    ref_keys: list[str] | None = option(None, "The label column, as a list of one. A usual name is found without it.")
    label_map: dict[str, Any] = option(
        dict, "From the data's labels to the model's, by name or number: `{neg: NEGATIVE, pos: 1}`.", _label_map
    )
    encoding: str | None = option(None, "Of a text file that is not UTF-8, UTF-16 or UTF-32.", encoding_name)
    delimiter: str | None = option(None, "Of a CSV file: a character, or `tab`. Found from the header.", one_character)

    def require_present(self) -> None:
        """Refuse a path that is neither here nor a possible hub name."""
        path = self.path or ""
        is_hub_name = re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", path)
        if not os.path.exists(path) and (not is_hub_name or path.lower().endswith((*TABLE_SUFFIXES, ".parquet"))):
            raise Unsupported(f"{self.prefix}path={path} was not found from {os.getcwd()}. Check the path.")

"""Reading one cell. Each function raises ValueError with what is wrong, and the table adds where."""

import ast
import io
import json
import math
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from steadybench.core.errors import Unsupported
from steadybench.hf.data.table import plain, shown

_MOST_LISTED = 12


def filled(value: Any) -> Any:
    if value is None or value != value or (isinstance(value, str) and not value.strip()):
        raise ValueError("is empty. Fill it in, or remove the row.")
    return value


def text(value: Any) -> str:
    if isinstance(filled(value), list | dict | bytes):
        raise ValueError(f"holds {shown(value)}, which is not text. Check the column and the task.")
    return str(value)


def encodable(value: str) -> str:
    if re.search("[\ud800-\udfff]", value):
        raise ValueError("holds half of a character that JSON writes in two parts, as after a cut. Correct the row.")
    return value


def passage(value: Any) -> str:
    """Text that may be blank, as many lines of a corpus are."""
    return text(value) if str(value or "").strip() else ""


def number(value: Any) -> float:
    spelled = str(filled(value)).strip().replace("−", "-")
    if re.fullmatch(r"[-+]?[1-9]\d{0,2},\d{3}", spelled):
        raise ValueError(f"holds {spelled}, whose comma may mark decimals or thousands. Use a point, or no mark.")
    with suppress(ValueError):
        if math.isfinite(found := float(spelled.replace(",", "."))):
            return found
    raise ValueError(f"holds {shown(value)}, which is not a number. Correct it, or check that this is a regression.")


def label(value: Any) -> str:
    """One spelling for 1, 1.0 and "1"."""
    if isinstance(filled(value), list | dict):
        raise ValueError(f"holds {shown(value)}, and an example is scored against one label. Check the column.")
    spelled = str(value).strip()
    whole = re.fullmatch(r"([-+]?\d+)(\.0+)?", spelled)
    return str(int(whole[1])) if whole else spelled


def unpacked(value: Any) -> Any:
    """A list or map that was saved into a CSV cell as JSON or as Python prints it."""
    if isinstance(value, str) and re.match(r"""\s*[\[{]\s*["'\d{\]]""", value):
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError):
                return parse(value.strip())
    return value


def words(value: Any) -> list[str]:
    """A list, or text with spaces between its items."""
    items = unpacked(filled(value))
    if not isinstance(items, list):
        items = text(items).split()
    if not items or any(item is None or isinstance(item, list | dict) for item in items):
        raise ValueError(f"holds {shown(value)}, which is not a list of words or tags. Correct the row.")
    return [str(item) for item in items]


def answers(value: Any) -> list[str]:
    """SQuAD's layouts, a list of texts, or one text. There are none for a question that has no answer."""
    found = unpacked(value)
    try:
        found = found["text"] if isinstance(found, dict) else found
        items = [item["text"] if isinstance(item, dict) else item for item in found] if type(found) is list else [found]
    except KeyError:
        raise ValueError(f"holds {shown(value)}, which has no key named text. Check the column.") from None
    return [str(item) for item in items if item is not None and str(item).strip()]


def image(value: Any, folder: Path, decoded: bool) -> Any:
    """From the image itself, as `datasets` stores it, or its path from `folder`.

    Upright and in colour if `decoded`. Otherwise its bytes, once their header has been read.
    """
    from PIL import Image, ImageOps

    if isinstance(filled(value), dict):
        value = value.get("bytes") or value.get("path")
    try:
        data = value if isinstance(value, bytes) else (folder / str(value)).read_bytes()
        opened = Image.open(io.BytesIO(data))
        return ImageOps.exif_transpose(opened).convert("RGB") if decoded else data
    except (OSError, Image.DecompressionBombError) as error:
        if isinstance(error, OSError) and error.strerror:
            raise ValueError(f"names {shown(value)}, which cannot be read: {error.strerror}. Check the path.") from None
        named = value if isinstance(value, str) else "this"
        raise ValueError(f"cannot be read: {named} is not an image. Replace it, or remove it.") from None


def listed(names: Sequence[str]) -> str:
    return ", ".join(names[:_MOST_LISTED]) + (f", … ({len(names)} in all)" if len(names) > _MOST_LISTED else "")


def model_labels(config: Any) -> list[str]:
    return [str(config.id2label.get(index, f"LABEL_{index}")) for index in range(config.num_labels)]


def are_unnamed(names: Sequence[str]) -> bool:
    """Whether these are the names that transformers makes up."""
    return all(name == f"LABEL_{index}" for index, name in enumerate(names))


def _is_number(label: str) -> bool:
    return bool(re.fullmatch(r"-?\d+", label))


class Labels:
    """Matches the data's labels to the model's: by name, or by number, and never by a guess.

    `own` are the names behind the data's numbers, if it has any.
    """

    def __init__(self, model: list[str], own: list[str] | None, label_map: dict[str, Any], prefix: str) -> None:
        self.model = model
        self._own = None if own and own == list(map(str, range(len(own)))) else own
        self._key = f"{prefix}label_map"
        self._by_name: dict[str, list[int]] = {}
        for index, name in enumerate(model):
            self._by_name.setdefault(plain(name), []).append(index)
        whole = set(self._by_name)
        for index, name in enumerate(model):  # ImageNet's labels list their synonyms
            for synonym in set(map(plain, name.split(","))) - whole:
                self._by_name.setdefault(synonym, []).append(index)
        self._map = {self._folded(key): self._target(key, value) for key, value in label_map.items()}
        self.matched: dict[str, int] = {}
        self.by_number = False

    @staticmethod
    def _folded(value: Any) -> str:
        spelled = label(value)
        return spelled if _is_number(spelled) else plain(spelled)

    def _named(self, label: str) -> list[int]:
        exact = [index for index, name in enumerate(self.model) if name == label]
        return exact or ([] if _is_number(label) else self._by_name.get(plain(label), []))

    def _target(self, key: str, value: int | str) -> int:
        """In a map, a number is an index and text is a name."""
        found = [value] if type(value) is int else self._named(str(value))
        if len(found) != 1 or not 0 <= found[0] < len(self.model):
            raise Unsupported(
                f"{self._key} sends {key} to {value}, which is not one label of the model. Use a number from 0 to "
                f"{len(self.model) - 1}, or one of: {listed(self.model)}."
            )
        return found[0]

    def _refusal(self, label: str, problem: str, target: object = None) -> ValueError:
        pair = [label, self.model[0] if target is None else target]
        key, value = (word if re.fullmatch(r"\w+", str(word)) else json.dumps(word) for word in pair)
        return ValueError(
            f"holds {shown(label)}, which {problem}. The model's labels, from number 0, are: {listed(self.model)}. "
            f"Correct the row, or say which is which with {self._key}, in the form {{{key}:{value}}}."
        )

    def _by_its_name(self, label: str) -> int:
        found = self._named(label)
        if len(found) != 1:
            problem = f"fits the model's labels {' and '.join(map(str, found))}" if found else "the model does not have"
            raise self._refusal(label, problem, found[0] if found else None)
        return found[0]

    def _decide(self, label: str) -> int:
        number = int(label) if _is_number(label) else None
        name = self._own[number] if self._own and number is not None and 0 <= number < len(self._own) else label
        for key in map(self._folded, (name, label)):
            if key in self._map:
                return self._map[key]
        if number is None:
            return self._by_its_name(label)
        if self._own and 0 <= number < len(self._own):
            same_order = len(self._own) == len(self.model) and (
                are_unnamed(self.model) or list(map(plain, self._own)) == list(map(plain, self.model))
            )
            return number if same_order else self._by_its_name(name)
        named, in_range = self._named(label), 0 <= number < len(self.model)
        if named and in_range and named != [number]:
            raise self._refusal(label, f"may be the model's label number {number} or the one so named", number)
        if named:
            return self._by_its_name(label)
        if not in_range:
            hint = " (-1 often marks a split without labels)" if number == -1 else ""
            raise self._refusal(label, f"is not among the model's numbers, 0 to {len(self.model) - 1}{hint}")
        self.by_number = True
        return number

    def match(self, value: Any) -> int:
        if (spelled := label(value)) not in self.matched:
            self.matched[spelled] = self._decide(spelled)
        return self.matched[spelled]

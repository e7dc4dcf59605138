"""Matching the data's labels to the model's: by name, or by number, and never by a guess."""

import json
import re
from collections.abc import Sequence
from typing import Any

from steadybench.core.errors import Unsupported
from steadybench.hf.data import cells
from steadybench.hf.data.table import plain, shown

_MOST_LISTED = 12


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
    """`own` are the names behind the data's numbers, if it has any. `match` raises ValueError like a cell's parser."""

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
    def _folded(label: Any) -> str:
        spelled = cells.label(label)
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
        label = cells.label(value)
        if label not in self.matched:
            self.matched[label] = self._decide(label)
        return self.matched[label]

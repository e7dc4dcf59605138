"""A tag for each word, scored by whole entities as CoNLL's script and seqeval do."""

import re
from collections.abc import Sequence
from typing import Any

from steadybench.core.errors import Unsupported
from steadybench.hf.data import cells
from steadybench.hf.data.labels import are_unnamed, listed, model_labels
from steadybench.hf.data.table import plain, shown
from steadybench.hf.data.tokens import Piece
from steadybench.hf.scores.record import Row
from steadybench.hf.scores.scorer import Outputs, Scorer

Tag = tuple[str, str]  # its place in an entity (B, I, E, S or O), and the entity's type
_OUTSIDE: Tag = ("O", "")


def tag_of(name: str) -> Tag:
    if name.upper() == "O":
        return _OUTSIDE
    if marked := re.fullmatch(r"([BIESLU])[-_](.+)", name, re.I):
        return {"L": "E", "U": "S"}.get(marked[1].upper(), marked[1].upper()), plain(marked[2])
    return "I", plain(name)


def entities(tags: Sequence[Tag]) -> set[tuple[str, int, int]]:
    """Each one's type, first word and last word. An I tag opens one too, so data with I tags alone is read rightly."""
    found, start = set(), 0
    for index, (place, kind) in enumerate(tags):
        next_place, next_kind = tags[index + 1] if index + 1 < len(tags) else _OUTSIDE
        if place in "OES" or next_place in "OBS" or kind != next_kind:
            if place != "O":
                found.add((kind, start, index))
            start = index + 1
    return found


def _uniform(tags: Sequence[Tag]) -> list[Tag]:
    """In the one scheme where every entity opens with B, so that schemes do not differ word by word."""
    uniform = [_OUTSIDE] * len(tags)
    for kind, first, last in entities(tags):
        uniform[first : last + 1] = [("B", kind)] + [("I", kind)] * (last - first)
    return uniform


class Entities(Scorer):
    def _prepare(self, model_config: Any) -> None:
        table, dataset = self.table, self.config.dataset
        column = self.about["label_column"] = table.labels("entities")
        self._own, self._names = table.classes(column), model_labels(model_config)
        if self._own and are_unnamed(self._names) and len(self._own) == len(self._names):
            self._names = self._own
        elif are_unnamed(self._names):
            self._name_by_map(dataset.label_map)
        self._tags = list(map(tag_of, self._names))
        self._kinds = {kind for _, kind in self._tags} | {""}
        self._has_entities = _OUTSIDE in self._tags
        if not self._has_entities and self.config.metrics != ["accuracy"]:
            raise Unsupported(
                f"The model's labels ({listed(self._names)}) have no O, so they mark no entities. Use the metric "
                f"accuracy alone; or, if they are unnamed, give each tag's number in {table.prefix}label_map."
            )
        self._map = {plain(key): self._target(key, value) for key, value in dataset.label_map.items()}
        self._labels = list(table.cells(column, lambda cell: list(map(self._match, cells.words(cell)))))
        self._warned = False
        for index, tags in enumerate(self._labels):
            if len(tags) != (words := len(self.examples.texts(index)[0])):
                raise Unsupported(f"{table.place(index)} has {words} words and {len(tags)} tags. Give each word one.")

    def _name_by_map(self, label_map: dict[str, Any]) -> None:
        for name, number in label_map.items():
            if type(number) is int and 0 <= number < len(self._names):
                self._names[number] = name

    def _target(self, key: str, value: int | str) -> Tag:
        tag = self._tags[value] if type(value) is int and 0 <= value < len(self._tags) else tag_of(str(value))
        if tag[1] not in self._kinds:
            raise Unsupported(
                f"{self.table.prefix}label_map sends {key} to {value}, which the model does not have. "
                f"Use O, a type of entity, or one of: {listed(self._names)}."
            )
        return tag

    def _match(self, value: str) -> Tag:
        name = label = cells.label(value)
        if label.isdecimal() and int(label) < len(named := self._own or self._names):
            name = named[int(label)]
        for key in map(plain, (label, name)):
            if key in self._map:
                return self._map[key]
        place, kind = tag_of(name)
        kind = self._map.get(kind, (place, kind))[1]
        if kind not in self._kinds:
            raise ValueError(
                f"holds the tag {shown(name)}, which the model does not have. Its tags are: {listed(self._names)}. "
                f"Correct it, or map its type with {self.table.prefix}label_map, in the form {{PERSON:PER,DATE:O}}."
            )
        return (place, kind) if kind else _OUTSIDE

    def references(self) -> object:
        return self._labels

    def read(self, piece: Piece, outputs: Outputs) -> Any:
        return outputs["logits"].argmax(-1)

    def _word_tags(self, pieces: list[Piece], readings: list[Any]) -> dict[int, Tag]:
        """A word has the tag of its first token, from the window in which that token is furthest from an edge."""
        firsts: dict[int, tuple[int, int]] = {}
        best: dict[int, tuple[int, Tag]] = {}
        for piece, predicted in zip(pieces, readings, strict=True):
            words = piece.encoding.word_ids
            for position, (word, offset) in enumerate(zip(words, piece.encoding.offsets, strict=True)):
                starts_here = word is not None and (position == 0 or words[position - 1] != word)
                if starts_here and firsts.setdefault(word, offset) == offset:
                    margin = min(position, len(words) - 1 - position)
                    if word not in best or margin > best[word][0]:
                        best[word] = margin, self._tags[predicted[position]]
        return {word: tag for word, (_, tag) in best.items()}

    def row(self, index: int, pieces: list[Piece], readings: list[Any]) -> Row:
        labels, found = self._labels[index], self._word_tags(pieces, readings)
        if len(found) < len(labels) and not self._warned:
            self._warned = True
            self.session.warn(
                "empty_words",
                f"Some words give no token (the first: {self.table.place(index)}), so the model cannot tag them and "
                "they count as tagged O. Look for invisible characters.",
            )
        predicted = [found.get(word, _OUTSIDE) for word in range(len(labels))]
        said, true = entities(predicted), entities(labels)
        if self._has_entities:
            predicted, labels = _uniform(predicted), _uniform(labels)
        return {
            "right": len(said & true),
            "predicted": len(said),
            "labelled": len(true),
            "right_words": sum(a == b for a, b in zip(predicted, labels, strict=True)),
            "words": len(labels),
        }

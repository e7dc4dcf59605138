"""Each kind of score: its labels, and what an example adds to it."""

import re
import string
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from steadybench.config.evaluation import EvaluationConfig
from steadybench.core.errors import Unsupported
from steadybench.hf.data import cells
from steadybench.hf.data.cells import Labels, are_unnamed, listed, model_labels
from steadybench.hf.data.examples import Examples, Piece
from steadybench.hf.data.splits import digest
from steadybench.hf.data.table import plain, shown
from steadybench.hf.models.source import Source
from steadybench.hf.scores.record import Row
from steadybench.measure.engine import Arrays

_FEW_CLASSES = 10
_LONGEST_ANSWER = 30  # tokens
_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
Tag = tuple[str, str]  # its place in an entity (B, I, E, S or O), and the entity's type
_OUTSIDE: Tag = ("O", "")


class Scorer(ABC):
    """It reads and checks the labels when it is made, which is before any weights load."""

    references: object  # what, beside the inputs, two runs must share for their scores to be paired

    def __init__(self, source: Source, config: EvaluationConfig, examples: Examples) -> None:
        self.session = source.session
        self.config = config
        self.examples = examples
        self.table = examples.table
        self.about: dict[str, Any] = {"inputs": examples.columns}  # kept in the result
        self._prepare(source.task_config)

    @abstractmethod
    def _prepare(self, model_config: Any) -> None: ...

    def _ignores(self, keys: Sequence[str], reason: str) -> None:
        for key in self.config.dataset.changed(*keys):
            self.session.note(f"{self.table.prefix}{key}", reason)

    def read(self, piece: Piece, outputs: Arrays) -> Any:
        """The little that is kept of the model's outputs for one piece."""
        return outputs["logits"]

    @abstractmethod
    def row(self, index: int, pieces: list[Piece], readings: list[Any]) -> Row:
        """What one example adds to the scores."""


class Classes(Scorer):
    """One class for each text or image."""

    def _prepare(self, model_config: Any) -> None:
        table, dataset, names = self.table, self.config.dataset, model_labels(model_config)
        if "top5_accuracy" in (self.config.metrics or ()) and len(names) <= 5:
            raise Unsupported(f"The metric top5_accuracy is always 1 for a model of {len(names)} labels. Use accuracy.")
        column = table.labels("classes")
        labels = Labels(names, table.classes(column), dataset.label_map, table.prefix)
        self._labels = list(table.cells(column, labels.match))
        self.references = list(map(plain, table.cells(column, cells.label)))
        is_binary = len(names) == 2
        self.about |= {"kind": "two_classes" if is_binary else "classes", "label_column": column}
        if len(names) <= _FEW_CLASSES:
            self.about["labels"] = {label: names[index] for label, index in sorted(labels.matched.items())}
        if is_binary:
            self.about["positive"] = names[1]
        absent = [name for index, name in enumerate(names) if index not in labels.matched.values()]
        if len(set(self._labels)) == 1 < len(table) or (absent and labels.by_number and len(names) <= _FEW_CLASSES):
            self.session.warn(
                "labels_absent",
                f"No scored row has the model's label {listed(absent)}. If the rows are sorted by label, score more of "
                f"them; if the data numbers its labels otherwise than the model, set {table.prefix}label_map.",
            )

    def row(self, index: int, pieces: list[Piece], readings: list[Any]) -> Row:
        order, label = np.argsort(-readings[0], kind="stable"), self._labels[index]
        return {"label": label, "predicted": order[0], "place": np.flatnonzero(order == label)[0]}


class Values(Scorer):
    """One number for each text."""

    def _prepare(self, model_config: Any) -> None:
        column = self.about["label_column"] = self.table.labels("values")
        self.references = self._labels = list(self.table.cells(column, cells.number))
        self._ignores(["label_map"], "a regression has no classes")

    def row(self, index: int, pieces: list[Piece], readings: list[Any]) -> Row:
        return {"label": self._labels[index], "predicted": float(readings[0][0])}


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
    """A tag for each word, scored by whole entities as CoNLL's script and seqeval do."""

    def _prepare(self, model_config: Any) -> None:
        table, dataset = self.table, self.config.dataset
        column = self.about["label_column"] = table.labels("entities")
        self._own, self._names = table.classes(column), model_labels(model_config)
        if self._own and are_unnamed(self._names) and len(self._own) == len(self._names):
            self._names = self._own
        elif are_unnamed(self._names):
            for name, number in dataset.label_map.items():
                if type(number) is int and 0 <= number < len(self._names):
                    self._names[number] = name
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
        self.references, self._warned = self._labels, False
        for index, tags in enumerate(self._labels):
            if len(tags) != (words := len(self.examples.texts(index)[0])):
                raise Unsupported(f"{table.place(index)} has {words} words and {len(tags)} tags. Give each word one.")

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

    def read(self, piece: Piece, outputs: Arrays) -> Any:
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


def _words(answer: str) -> list[str]:
    return re.sub(r"\b(an?|the)\b", " ", answer.lower().translate(_NO_PUNCTUATION)).split()


def compare_answer(predicted: str, answers: list[str]) -> Row:
    """Against the best of the right answers. Where there is none, only an empty answer is right."""
    said = _words(predicted)
    right = list(filter(None, map(_words, answers))) or [[]]

    def overlap(words: list[str]) -> float:
        return 2 * (Counter(said) & Counter(words)).total() / (len(said) + len(words)) if said or words else 1

    return {"exact": said in right, "f1": max(map(overlap, right))}


class Answers(Scorer):
    """An answer taken from a context of any length, scored by SQuAD's rules."""

    def _prepare(self, model_config: Any) -> None:
        table = self.table
        column = self.about["label_column"] = table.labels("answers")
        self.references = self._answers = list(table.cells(column, cells.answers))
        self._may_abstain = "squad_v2" in (self.config.metrics or ())
        self._ignores(["label_map"], "answers have no classes")
        if [] in self._answers and not self._may_abstain:
            raise Unsupported(
                f"{table.place(self._answers.index([]))}: the column {column} holds no answer. Fill it in; or, if "
                "some questions have none, use the metric squad_v2."
            )

    def read(self, piece: Piece, outputs: Arrays) -> Any:
        """The window's best span, as its score and its characters, and the score of giving no answer."""
        starts, ends = outputs["start_logits"], outputs["end_logits"]
        inside = np.flatnonzero([sequence == 1 for sequence in piece.encoding.sequence_ids])
        if not len(inside):
            return -np.inf, 0, 0, starts[0] + ends[0]
        reach = inside[None, :] - inside[:, None]
        scores = np.where((reach >= 0) & (reach < _LONGEST_ANSWER), starts[inside, None] + ends[None, inside], -np.inf)
        first, last = inside[list(np.unravel_index(scores.argmax(), scores.shape))]
        return scores.max(), piece.encoding.offsets[first][0], piece.encoding.offsets[last][1], starts[0] + ends[0]

    def row(self, index: int, pieces: list[Piece], readings: list[Any]) -> Row:
        score, start, end, _ = max(readings, key=lambda reading: reading[0])
        abstains = self._may_abstain and min(reading[3] for reading in readings) > score
        return compare_answer("" if abstains else self.examples.texts(index)[1][start:end], self._answers[index])


class Perplexity(Scorer):
    """How well a causal model predicts each next token of a text."""

    def _prepare(self, model_config: Any) -> None:
        table = self.table
        self._ignores(["ref_keys", "label_map"], "perplexity needs no labels")
        tokens = {}
        for index in range(len(table)):
            if pieces := self.examples.pieces(index):
                tokens[index] = digest(piece.inputs["input_ids"][piece.seen :].tobytes() for piece in pieces)
        if not tokens:
            raise Unsupported(f"No row of {table.name} has two tokens, so there is nothing to predict. Check the data.")
        if short := len(table) - len(tokens):
            self.session.warn(
                "rows_skipped",
                f"{short} of {len(table)} rows are blank or one token long, and hold nothing to predict.",
            )
        table.rows = [table.rows[index] for index in tokens]
        self.references = list(tokens.values())  # perplexities compare only over the same tokens in the same windows

    def read(self, piece: Piece, outputs: Arrays) -> Any:
        targets = torch.from_numpy(piece.inputs["input_ids"][piece.seen :])
        logits = torch.from_numpy(outputs["logits"][piece.seen - 1 : -1])
        return torch.nn.functional.cross_entropy(logits, targets, reduction="sum").item(), len(targets)

    def row(self, index: int, pieces: list[Piece], readings: list[Any]) -> Row:
        return {"loss": sum(loss for loss, _ in readings), "tokens": sum(tokens for _, tokens in readings)}

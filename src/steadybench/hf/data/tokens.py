"""Text → a model's inputs, one unpadded window at a time."""

import inspect
from dataclasses import dataclass
from typing import Any

import numpy as np

from steadybench.core.errors import Unsupported
from steadybench.hf.models.source import Source
from steadybench.hf.tasks.context import context
from steadybench.hf.tasks.inputs import Inputs
from steadybench.hf.tasks.processors import Processors
from steadybench.hf.tasks.registry import Task

_LENGTHS = {"question-answering": 384, "text-generation": 1024}
_USUAL_LENGTH = 512


@dataclass
class Piece:
    """One input of the model, without the batch dimension. A long example has several."""

    inputs: Inputs
    encoding: Any = None  # the tokenizer's record of where each token came from
    seen: int = 0  # tokens at its start that the piece before it has covered


class Tokens:
    def __init__(
        self, processors: Processors, source: Source, task: Task, length: int | None, stride: int | None = None
    ) -> None:
        self.tokenizer = processors.tokenizer
        if self.tokenizer is None:
            raise Unsupported(
                f"Real text needs the model's tokenizer, and none could be loaded from {source.name}. "
                "Name one with backend.processor."
            )
        model_class = source.model_class(task.auto_class)
        self.config = source.config_for(model_class)
        self._taken = inspect.signature(model_class.forward).parameters
        limit = context(self.config, "decoder" if task.name == "text-generation" else "encoder")
        if length and limit and length > limit:
            raise Unsupported(f"scenario.max_length={length} is longer than the model's context of {limit}. Lower it.")
        usual = _LENGTHS.get(task.name, _USUAL_LENGTH)
        self.length = length or min(usual, limit or usual)
        # A question may take a third of a window, and its context still has to move on.
        room = self.length - self.tokenizer.num_special_tokens_to_add(task.name == "question-answering")
        room -= self.length // 3 if task.name == "question-answering" else 0
        if stride is not None and stride >= room:
            raise Unsupported(f"scenario.stride={stride} leaves no room in {self.length} tokens. Keep it below {room}.")
        self.stride = min(self.length // 3, room - 1) if stride is None else stride

    def _inputs(self, fields: Any) -> Inputs:
        names = ("input_ids", "attention_mask", "token_type_ids")
        return {name: np.array(fields[name], np.int64) for name in names if name in fields and name in self._taken}

    def cut(self, *texts: str) -> tuple[Piece, bool]:
        """One text or a pair in one piece, and whether its end had to be cut off."""
        fields = self.tokenizer(*texts, verbose=False)
        is_long = len(fields["input_ids"]) > self.length
        if is_long:
            fields = self.tokenizer(*texts, truncation=True, max_length=self.length)
        return Piece(self._inputs(fields)), is_long

    def _windows(self, *texts: Any, **options: Any) -> list[Piece]:
        if not self.tokenizer.is_fast:
            raise Unsupported(
                f"{type(self.tokenizer).__name__} does not tell where each token came from, and this task needs that. "
                "Name a tokenizer that has a tokenizer.json with backend.processor."
            )
        found = self.tokenizer(
            *texts, max_length=self.length, stride=self.stride, return_overflowing_tokens=True, **options
        )
        return [
            Piece(self._inputs({name: values[index] for name, values in found.items()}), encoding)
            for index, encoding in enumerate(found.encodings)
        ]

    def words(self, words: list[str]) -> list[Piece]:
        # Where the space before a word is part of its token.
        if self.tokenizer.is_fast and "ByteLevel" in repr(self.tokenizer.backend_tokenizer.pre_tokenizer):
            words = [f" {word}" for word in words]
        return self._windows(words, is_split_into_words=True, truncation=True)

    def question(self, question: str, passage: str) -> tuple[list[Piece], bool]:
        """The question beside each window of the passage, and whether the question had to be cut."""
        question, most = question.strip(), self.length // 3
        ids = self.tokenizer(question, add_special_tokens=False, verbose=False)["input_ids"]
        is_long, kept = len(ids) > most, most
        while len(self.tokenizer.tokenize(question)) > most:  # decoding and encoding again may add tokens
            question, kept = self.tokenizer.decode(ids[:kept]), kept - 1
        return self._windows(question, passage, truncation="only_second"), is_long

    def running(self, text: str) -> list[Piece]:
        """Windows in which every token but the text's first is predicted once. None for less than two tokens."""
        ids = self.tokenizer(text, verbose=False)["input_ids"] if text else []
        pieces: list[Piece] = []
        covered = 1
        while covered < len(ids):
            start = covered - max(1, self.stride) if pieces else 0
            window = ids[start : start + self.length]
            inputs = self._inputs({"input_ids": window, "attention_mask": [1] * len(window)})
            pieces.append(Piece(inputs, seen=covered - start))
            covered = start + len(window)
        return pieces

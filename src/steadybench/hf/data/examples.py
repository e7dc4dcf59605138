"""A table's rows as a model's inputs, one unpadded window at a time."""

import inspect
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from steadybench.config.dataset import DatasetConfig
from steadybench.config.evaluation import KINDS
from steadybench.core.errors import Unsupported
from steadybench.hf.data import cells, splits
from steadybench.hf.data.table import Table
from steadybench.hf.models.source import Source
from steadybench.hf.tasks.inputs import Inputs
from steadybench.hf.tasks.processors import Processors
from steadybench.hf.tasks.text import context

_LENGTHS = {"question-answering": 384, "text-generation": 1024}
_USUAL_LENGTH = 512
_CELLS = {"token-classification": cells.words, "text-generation": cells.passage}
CALL_KEYS = ("max_length", "truncation", "padding", "padding_side", "stride")
_LONGEST_CALIBRATED = 512  # tokens; calibration holds every activation of a call


@dataclass
class Piece:
    """One input of the model, without the batch dimension. A long example has several."""

    inputs: Inputs
    encoding: Any = None  # the tokenizer's record of where each token came from
    seen: int = 0  # tokens at its start that the piece before it has covered


class Tokens:
    def __init__(self, processors: Processors, source: Source, length: int | None, stride: int | None = None) -> None:
        self.tokenizer, task = processors.tokenizer, source.task
        if self.tokenizer is None:
            raise Unsupported(
                f"Real text needs the model's tokenizer, and none could be loaded from {source.name}. "
                "Name one with backend.processor."
            )
        self._taken = inspect.signature(source.task_class.forward).parameters
        limit = context(source.task_config, "decoder" if task.name == "text-generation" else "encoder")
        if length and limit and length > limit:
            raise Unsupported(f"scenario.max_length={length} is longer than the model's context of {limit}. Lower it.")
        usual, self._as_read = source.max_tokens or _LENGTHS.get(task.name, _USUAL_LENGTH), source.as_read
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

    def cut(self, *texts: str, **options: Any) -> tuple[Piece, bool]:
        """One text or a pair in one piece, and whether its end had to be cut off."""
        texts = tuple(map(self._as_read, texts))
        fields = self.tokenizer(*texts, verbose=False, **options)
        is_long = len(fields["input_ids"]) > self.length
        if is_long:
            fields = self.tokenizer(*texts, truncation=True, max_length=self.length, **options)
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


def _read_as(source: Source) -> str:
    """The task whose kind of data this one takes."""
    task = source.task
    if task.name in KINDS:
        return task.name
    takes = source.task_class.main_input_name
    if task.generates or task.name == "multiple-choice" or takes not in ("input_ids", "pixel_values"):
        raise Unsupported(f"Real data cannot be read for the task {task.name}. Use a task on one text or one image.")
    return "text-classification" if takes == "input_ids" else "image-classification"


class Examples:
    """Rows are read one at a time, so that a large split takes no more memory than a small one."""

    def __init__(self, source: Source, table: Table, length: int | None = None, stride: int | None = None) -> None:
        session = source.session
        self.table = table
        self.task = _read_as(source)
        self.columns = table.inputs(self.task)
        self.processors = Processors(session, source)
        self.truncated: set[int] = set()
        if table.dataset.data_keys.secondary and len(self.columns) == 1:
            session.note(f"{table.prefix}data_keys.secondary", f"{source.task.name} has one input")
        for key in session.experiment.backend.processor_kwargs.keys() & CALL_KEYS:
            session.note(f"backend.processor_kwargs.{key}", "real text is cut by scenario.max_length")
        self.tokens: Tokens | None = None
        if self.task == "image-classification":
            self._image_processor = self.processors.for_images()
        else:
            self.tokens = Tokens(self.processors, source, length, stride)

    def _image(self, index: int, decoded: bool) -> Any:
        folder = Path(self.table.rows[index][0].name).parent
        return self.table.cell(index, self.columns[0], lambda value: cells.image(value, folder, decoded))

    def texts(self, index: int) -> list[Any]:
        return [self.table.cell(index, column, _CELLS.get(self.task, cells.text)) for column in self.columns]

    def contents(self) -> Iterator[object]:
        """What identifies each example. Going through them finds any row that cannot be read."""
        for index in range(len(self.table)):
            yield self.texts(index) if self.tokens else self._image(index, decoded=False)

    def pieces(self, index: int) -> list[Piece]:
        if not self.tokens:
            image = self._image(index, decoded=True)
            pixels = self._image_processor(images=image, return_tensors="pt")["pixel_values"][0]
            return [Piece({"pixel_values": np.ascontiguousarray(pixels.numpy(), np.float32)})]
        texts = self.texts(index)
        if self.task == "token-classification":
            return self.tokens.words(*texts)
        if self.task == "text-generation":
            return self.tokens.running(*texts)
        if self.task == "question-answering":
            pieces, was_cut = self.tokens.question(*texts)
        else:
            piece, was_cut = self.tokens.cut(*texts)
            pieces = [piece]
        if was_cut:
            self.truncated.add(index)
        return pieces


def calibration_batches(source: Source, dataset: DatasetConfig, count: int) -> Iterator[Inputs]:
    """`count` batches of one unpadded example. They are spread over the split, which may be sorted by label."""
    table = splits.read(source.session, dataset, _read_as(source), "calibration_split")
    examples = Examples(source, table)
    if examples.tokens and examples.tokens.length > _LONGEST_CALIBRATED:
        examples.tokens.length, examples.tokens.stride = _LONGEST_CALIBRATED, 0
    rows = [index for index in range(len(table)) if examples.task != "text-generation" or any(examples.texts(index))]
    wanted, made = min(count, len(rows)), 0
    for step in range(wanted):
        for piece in examples.pieces(rows[step * len(rows) // wanted])[:1]:
            made += 1
            yield {name: array[None] for name, array in piece.inputs.items()}
    if not made:
        raise Unsupported(f"{table.name} holds no text to calibrate on in {table.split}. Check the split.")
    if made < count:
        source.session.warn(
            "few_samples",
            f"{count} calibration samples were asked for, and {table.split} of {table.name} gave {made}. "
            "Use a larger split, or ask for fewer.",
        )

"""A table's rows as the inputs of a task."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import transformers

from steadybench.config.evaluation import KINDS
from steadybench.core.errors import Unsupported
from steadybench.hf.data import cells
from steadybench.hf.data.table import Table
from steadybench.hf.data.tokens import Piece, Tokens
from steadybench.hf.models.source import Source
from steadybench.hf.tasks.processors import Processors
from steadybench.hf.tasks.registry import Task
from steadybench.measure.session import Session

_CELLS = {"token-classification": cells.words, "text-generation": cells.passage}
_CALL_KEYS = ("max_length", "truncation", "padding", "padding_side", "stride")


def read_as(source: Source, task: Task) -> str:
    """The task whose kind of data this one takes."""
    if task.name in KINDS:
        return task.name
    takes = source.model_class(task.auto_class).main_input_name
    if task.generates or task.name == "multiple-choice" or takes not in ("input_ids", "pixel_values"):
        raise Unsupported(f"Real data cannot be read for the task {task.name}. Use a task on one text or one image.")
    return "text-classification" if takes == "input_ids" else "image-classification"


class Examples:
    """Rows are read one at a time, so that a large split takes no more memory than a small one."""

    def __init__(
        self,
        session: Session,
        source: Source,
        task: Task,
        table: Table,
        length: int | None = None,
        stride: int | None = None,
    ) -> None:
        self.table = table
        self.task = read_as(source, task)
        self.columns = table.inputs(self.task)
        self.processors = Processors(session, source)
        self.truncated: set[int] = set()
        if table.dataset.data_keys.secondary and len(self.columns) == 1:
            session.note(f"{table.prefix}data_keys.secondary", f"{task.name} has one input")
        for key in session.experiment.backend.processor_kwargs.keys() & _CALL_KEYS:
            session.note(f"backend.processor_kwargs.{key}", "real text is cut by scenario.max_length")
        self.tokens: Tokens | None = None
        if self.task == "image-classification":
            whole = self.processors.whole()
            self._image_processor = whole.image_processor if isinstance(whole, transformers.ProcessorMixin) else whole
        else:
            self.tokens = Tokens(self.processors, source, task, length, stride)

    def __len__(self) -> int:
        return len(self.table)

    def _image(self, index: int, decoded: bool) -> Any:
        folder = Path(self.table.rows[index][0].name).parent
        return self.table.cell(index, self.columns[0], lambda value: cells.image(value, folder, decoded))

    def texts(self, index: int) -> list[Any]:
        return [self.table.cell(index, column, _CELLS.get(self.task, cells.text)) for column in self.columns]

    def contents(self) -> Iterator[object]:
        """What identifies each example. Going through them finds any row that cannot be read."""
        for index in range(len(self)):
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

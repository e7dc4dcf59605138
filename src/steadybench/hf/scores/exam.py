"""Labelled data, read and checked before the model loads, and the scoring of an engine on it."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np
import transformers

from steadybench.config.evaluation import EvaluationConfig, kind_of, score_names
from steadybench.core.errors import Unsupported
from steadybench.hf.data import splits
from steadybench.hf.data.examples import Examples, Piece
from steadybench.hf.models.source import Source
from steadybench.hf.scores import record, scorers
from steadybench.measure.engine import Arrays, Engine, Workload
from steadybench.measure.session import Progress

_SCORERS: dict[str, type[scorers.Scorer]] = {
    "classes": scorers.Classes,
    "values": scorers.Values,
    "entities": scorers.Entities,
    "answers": scorers.Answers,
    "tokens": scorers.Perplexity,
}
_SORTED_TOGETHER = 32  # batches; only these are held at once


def _length(piece: Piece) -> int:
    return len(next(iter(piece.inputs.values())))


def _is_regression(source: Source, asked: bool | None) -> bool:
    if source.task.name != "text-classification":
        if asked is not None:
            source.session.note("scenario.is_regression", f"the task is {source.task.name}")
        return False
    outputs: int = source.task_config.num_labels
    if asked not in (None, outputs == 1):
        has = "one output, which is a number and not a class" if outputs == 1 else f"{outputs} classes"
        raise Unsupported(
            f"is_regression={str(asked).lower()}, but the model has {has}. Correct it, or name another model."
        )
    return outputs == 1


class Exam:
    """The examples are run in padded batches of like length."""

    def __init__(self, source: Source, config: EvaluationConfig) -> None:
        session, task, model_config = source.session, source.task, source.task_config
        self._session = session
        self._untrained = Unsupported(
            f"The checkpoint {source.name} lacks trained weights for {task.name}, and a score of random weights means "
            "nothing. Name a model that was trained for the task, or correct backend.task."
        )
        kind_of(task.name, None)  # refuses a task that cannot be scored
        # A language model's head also comes in checkpoints of other classes, such as multimodal ones.
        saved = set(source.config.architectures or ()) & set(dir(transformers))
        if saved and source.task_class.__name__ not in saved and not task.generates:
            raise self._untrained
        is_regression = _is_regression(source, config.is_regression)
        kind, self._names = kind_of(task.name, is_regression), score_names(task.name, is_regression, config.metrics)
        table = splits.read(session, config.dataset, task.name)
        available, table.rows = len(table), table.rows[: config.max_eval_samples]
        examples = self._examples = Examples(source, table, config.max_length, config.stride)
        self._scorer = _SCORERS[kind](source, config, examples)
        self._about: dict[str, Any] = {
            "kind": kind,
            "data": table.name,
            "split": table.split,
            "available": available,
            "digest": splits.digest([splits.digest(examples.contents()), self._scorer.references]),
            **self._scorer.about,
        }
        self._size = config.batch_size or (1 if kind == "tokens" else 8)
        self._per_token = kind not in ("classes", "values")
        self._pad, self._pads_left = 0, model_config.model_type == "xlnet"  # it reads its class from the last position
        self.processor, shapes = examples.processors.used_name, {"batch_size": self._size}
        if examples.tokens:
            shapes["max_length"] = examples.tokens.length
            owners = (model_config, examples.tokens.tokenizer)
            named = [getattr(owner, key, None) for key in ("pad_token_id", "eos_token_id") for owner in owners]
            self._pad = next((token for token in named if isinstance(token, int) and token >= 0), 0)
            if not self._per_token:  # a head on a decoder finds each row's end by it
                model_config.pad_token_id = self._pad
        elif config.max_length:
            session.note("scenario.max_length", "the inputs are images")
        if config.stride is not None and not self._per_token:
            session.note("scenario.stride", f"{task.name} reads no windows")
        pieces = (piece for index in range(len(table)) for piece in examples.pieces(index))
        self.workload = Workload(inputs=self._stacked(list(islice(pieces, self._size))), shapes=shapes)

    def _stacked(self, pieces: list[Piece]) -> Arrays:
        longest = max(map(_length, pieces))

        def padded(name: str, piece: Piece) -> Any:
            gap, fill = longest - _length(piece), self._pad if name == "input_ids" else 0
            array = piece.inputs[name]
            return np.pad(array, (gap, 0) if self._pads_left else (0, gap), constant_values=fill) if gap else array

        return {name: np.stack([padded(name, piece) for piece in pieces]) for name in pieces[0].inputs}

    def _predict(self, engine: Engine, pieces: list[Piece]) -> Iterator[tuple[Piece, Arrays]]:
        """Each piece with its logits. Tokens are counted from the end, since an adapter may put its own in front."""
        outputs, longest = engine.predict(self._stacked(pieces)), max(map(_length, pieces))
        for row, piece in enumerate(pieces):
            start = -_length(piece) if self._pads_left else -longest
            own = slice(start, start + _length(piece) or None) if self._per_token else slice(None)
            yield piece, {name: array[row][own] for name, array in outputs.items() if name.endswith("logits")}

    def _rows(self, engine: Engine) -> Iterator[record.Row]:
        """An example whose outputs are not finite has none."""
        total, step = len(self._examples.table), self._size * _SORTED_TOGETHER
        for start in range(0, total, step):
            group = {index: self._examples.pieces(index) for index in range(start, min(start + step, total))}
            waiting = sorted((piece for pieces in group.values() for piece in pieces), key=_length)
            readings: dict[int, Any] = {}
            for done in range(0, len(waiting), self._size):
                reached = start + len(group) * done // len(waiting)
                self._session.report(Progress("scoring", reached, total, f"{reached:,} of {total:,} examples"))
                for piece, outputs in self._predict(engine, waiting[done : done + self._size]):
                    if all(np.isfinite(array).all() for array in outputs.values()):
                        readings[id(piece)] = self._scorer.read(piece, outputs)
            for index, pieces in group.items():
                if all(id(piece) in readings for piece in pieces):
                    yield self._scorer.row(index, pieces, [readings[id(piece)] for piece in pieces])

    def score(self, engine: Engine) -> dict[str, Any]:
        session, examples, table = self._session, self._examples, self._examples.table
        if any(notice["code"] == "random_weights" for notice in session.warnings):
            raise self._untrained
        rows = list(self._rows(engine))
        if examples.truncated and examples.tokens:
            what, most = "texts", examples.tokens.length
            if examples.task == "question-answering":
                what, most = "questions", most // 3
            session.warn(
                "truncated",
                f"{len(examples.truncated)} of {len(table)} {what} were cut to {most} tokens (the first: "
                f"{table.place(min(examples.truncated))}). Raise scenario.max_length if the model allows.",
            )
        scores = record.of(session, self._about["kind"], self._names, rows, len(table) - len(rows))
        return self._about | {"truncated": len(examples.truncated)} | scores

"""Running every example through a backend, in padded batches of like length."""

from typing import Any

import numpy as np

from steadybench.hf.data.examples import Examples
from steadybench.hf.data.tokens import Piece
from steadybench.hf.scores.record import Row
from steadybench.hf.scores.scorer import Outputs, Scorer
from steadybench.hf.tasks.inputs import Inputs
from steadybench.measure.engine import Engine
from steadybench.measure.session import Progress, Session

_SORTED_TOGETHER = 32  # batches; only these are held at once
_PER_TOKEN = ("token-classification", "question-answering", "text-generation")


def _length(piece: Piece) -> int:
    return len(next(iter(piece.inputs.values())))


class Batches:
    def __init__(self, examples: Examples, model_config: Any, size: int) -> None:
        self.size = size
        self._examples = examples
        self._pad = 0
        self._pads_left = model_config.model_type == "xlnet"  # it reads its class from the last position
        if examples.tokens:
            owners = (model_config, examples.tokens.tokenizer)
            named = [getattr(owner, key, None) for key in ("pad_token_id", "eos_token_id") for owner in owners]
            self._pad = next((token for token in named if isinstance(token, int) and token >= 0), 0)
            if examples.task == "text-classification":  # a head on a decoder finds each row's end by it
                model_config.pad_token_id = self._pad

    def _stacked(self, pieces: list[Piece]) -> Inputs:
        longest = max(map(_length, pieces))

        def padded(name: str, piece: Piece) -> Any:
            gap, fill = longest - _length(piece), self._pad if name == "input_ids" else 0
            array = piece.inputs[name]
            return np.pad(array, (gap, 0) if self._pads_left else (0, gap), constant_values=fill) if gap else array

        return {name: np.stack([padded(name, piece) for piece in pieces]) for name in pieces[0].inputs}

    def first(self) -> Inputs:
        pieces: list[Piece] = []
        for index in range(len(self._examples)):
            pieces += self._examples.pieces(index)
            if len(pieces) >= self.size:
                break
        return self._stacked(pieces[: self.size])

    def _predict(self, engine: Engine, pieces: list[Piece]) -> list[Outputs]:
        outputs = engine.predict(self._stacked(pieces))
        outputs = {name: array for name, array in outputs.items() if name.endswith("logits")}
        longest = max(map(_length, pieces))

        def own(piece: Piece) -> slice:
            """Counted from the end, since an adapter may put tokens of its own in front."""
            if self._examples.task not in _PER_TOKEN:
                return slice(None)
            return (
                slice(-_length(piece), None) if self._pads_left else slice(-longest, _length(piece) - longest or None)
            )

        return [{name: array[row][own(piece)] for name, array in outputs.items()} for row, piece in enumerate(pieces)]

    def score(self, session: Session, engine: Engine, scorer: Scorer) -> tuple[list[Row], int]:
        """Each example's row, and how many examples have none because their outputs were not finite."""
        rows, total, step = [], len(self._examples), self.size * _SORTED_TOGETHER
        for start in range(0, total, step):
            group = {index: self._examples.pieces(index) for index in range(start, min(start + step, total))}
            waiting = sorted((piece for pieces in group.values() for piece in pieces), key=_length)
            readings: dict[int, Any] = {}
            for done in range(0, len(waiting), self.size):
                reached = start + len(group) * done // len(waiting)
                session.report(Progress("scoring", reached, total, f"{reached:,} of {total:,} examples"))
                batch = waiting[done : done + self.size]
                for piece, outputs in zip(batch, self._predict(engine, batch), strict=True):
                    if all(np.isfinite(array).all() for array in outputs.values()):
                        readings[id(piece)] = scorer.read(piece, outputs)
            for index, pieces in group.items():
                if all(id(piece) in readings for piece in pieces):
                    rows.append(scorer.row(index, pieces, [readings[id(piece)] for piece in pieces]))
        return rows, total - len(rows)

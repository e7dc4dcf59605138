"""An answer taken from a context of any length, scored by SQuAD's rules."""

import re
import string
from collections import Counter
from typing import Any

import numpy as np

from steadybench.core.errors import Unsupported
from steadybench.hf.data import cells
from steadybench.hf.data.tokens import Piece
from steadybench.hf.scores.record import Row
from steadybench.hf.scores.scorer import Outputs, Scorer

_LONGEST_ANSWER = 30  # tokens
_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)


def _words(answer: str) -> list[str]:
    return re.sub(r"\b(an?|the)\b", " ", answer.lower().translate(_NO_PUNCTUATION)).split()


def compare(predicted: str, answers: list[str]) -> Row:
    """Against the best of the right answers. Where there is none, only an empty answer is right."""
    said = _words(predicted)
    right = list(filter(None, map(_words, answers))) or [[]]

    def overlap(words: list[str]) -> float:
        return 2 * (Counter(said) & Counter(words)).total() / (len(said) + len(words)) if said or words else 1

    return {"exact": said in right, "f1": max(map(overlap, right))}


class Answers(Scorer):
    def _prepare(self, model_config: Any) -> None:
        table = self.table
        column = self.about["label_column"] = table.labels("answers")
        self._answers = list(table.cells(column, cells.answers))
        self._may_abstain = "squad_v2" in (self.config.metrics or ())
        self._ignores(["label_map"], "answers have no classes")
        if [] in self._answers and not self._may_abstain:
            raise Unsupported(
                f"{table.place(self._answers.index([]))}: the column {column} holds no answer. Fill it in; or, if "
                "some questions have none, use the metric squad_v2."
            )

    def references(self) -> object:
        return self._answers

    def read(self, piece: Piece, outputs: Outputs) -> Any:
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
        return compare("" if abstains else self.examples.texts(index)[1][start:end], self._answers[index])

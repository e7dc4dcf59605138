"""What the evaluation scenario needs of each kind of score."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from steadybench.config.evaluation import EvaluationConfig
from steadybench.hf.data.examples import Examples
from steadybench.hf.data.tokens import Piece
from steadybench.hf.scores.record import Array, Row
from steadybench.measure.session import Session

Outputs = dict[str, Array]


class Scorer(ABC):
    """It reads and checks the labels when it is made, which is before any weights load."""

    def __init__(self, session: Session, config: EvaluationConfig, examples: Examples, model_config: Any) -> None:
        self.session = session
        self.config = config
        self.examples = examples
        self.table = examples.table
        self.about: dict[str, Any] = {"inputs": examples.columns}  # kept in the result
        self._prepare(model_config)

    @abstractmethod
    def _prepare(self, model_config: Any) -> None: ...

    def _ignores(self, keys: Sequence[str], reason: str) -> None:
        for key in self.config.dataset.changed(*keys):
            self.session.note(f"{self.table.prefix}{key}", reason)

    @abstractmethod
    def references(self) -> object:
        """What, beside the inputs, two runs must share for their scores to be paired."""

    def read(self, piece: Piece, outputs: Outputs) -> Any:
        """The little that is kept of the model's outputs for one piece."""
        return outputs["logits"]

    @abstractmethod
    def row(self, index: int, pieces: list[Piece], readings: list[Any]) -> Row:
        """What one example adds to the scores."""

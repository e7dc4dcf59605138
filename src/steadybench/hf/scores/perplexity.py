"""How well a causal model predicts each next token of a text."""

from typing import Any

import torch

from steadybench.core.errors import Unsupported
from steadybench.hf.data.fingerprint import digest
from steadybench.hf.data.tokens import Piece
from steadybench.hf.scores.record import Row
from steadybench.hf.scores.scorer import Outputs, Scorer


class Perplexity(Scorer):
    def _prepare(self, model_config: Any) -> None:
        table = self.table
        self._ignores(["ref_keys", "label_map"], "perplexity needs no labels")
        self._tokens = {}
        for index in range(len(table)):
            if pieces := self.examples.pieces(index):
                self._tokens[index] = digest(piece.inputs["input_ids"][piece.seen :].tobytes() for piece in pieces)
        if not self._tokens:
            raise Unsupported(f"No row of {table.name} has two tokens, so there is nothing to predict. Check the data.")
        if short := len(table) - len(self._tokens):
            self.session.warn(
                "rows_skipped",
                f"{short} of {len(table)} rows are blank or one token long, and hold nothing to predict.",
            )
        table.rows = [table.rows[index] for index in self._tokens]

    def references(self) -> object:
        """Perplexities compare only over the same tokens in the same windows."""
        return list(self._tokens.values())

    def read(self, piece: Piece, outputs: Outputs) -> Any:
        targets = torch.from_numpy(piece.inputs["input_ids"][piece.seen :])
        logits = torch.from_numpy(outputs["logits"][piece.seen - 1 : -1])
        return torch.nn.functional.cross_entropy(logits, targets, reduction="sum").item(), len(targets)

    def row(self, index: int, pieces: list[Piece], readings: list[Any]) -> Row:
        return {"loss": sum(loss for loss, _ in readings), "tokens": sum(tokens for _, tokens in readings)}

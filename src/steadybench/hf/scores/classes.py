"""One class, or one number, for each text or image."""

from typing import Any

import numpy as np

from steadybench.core.errors import Unsupported
from steadybench.hf.data import cells
from steadybench.hf.data.labels import Labels, listed, model_labels
from steadybench.hf.data.table import plain
from steadybench.hf.data.tokens import Piece
from steadybench.hf.scores.record import Row
from steadybench.hf.scores.scorer import Scorer

_FEW_CLASSES = 10


class Classes(Scorer):
    def _prepare(self, model_config: Any) -> None:
        table, dataset, names = self.table, self.config.dataset, model_labels(model_config)
        if "top5_accuracy" in (self.config.metrics or ()) and len(names) <= 5:
            raise Unsupported(f"The metric top5_accuracy is always 1 for a model of {len(names)} labels. Use accuracy.")
        column = self._column = table.labels("classes")
        labels = Labels(names, table.classes(column), dataset.label_map, table.prefix)
        self._labels = list(table.cells(column, labels.match))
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

    def references(self) -> object:
        return [plain(label) for label in self.table.cells(self._column, cells.label)]

    def row(self, index: int, pieces: list[Piece], readings: list[Any]) -> Row:
        order, label = np.argsort(-readings[0], kind="stable"), self._labels[index]
        return {"label": label, "predicted": order[0], "place": np.flatnonzero(order == label)[0]}


class Values(Scorer):
    def _prepare(self, model_config: Any) -> None:
        column = self.about["label_column"] = self.table.labels("values")
        self._labels = list(self.table.cells(column, cells.number))
        self._ignores(["label_map"], "a regression has no classes")

    def references(self) -> object:
        return self._labels

    def row(self, index: int, pieces: list[Piece], readings: list[Any]) -> Row:
        return {"label": self._labels[index], "predicted": float(readings[0][0])}

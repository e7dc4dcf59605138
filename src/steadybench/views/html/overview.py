"""The table of all points, and the figures that the page draws its charts from."""

from typing import Any

from steadybench.analysis.rows import Figure
from steadybench.core.metrics import METRICS, definition, is_score
from steadybench.core.result import LATENCIES
from steadybench.views.html.entries import LATENCY, Entry, Points, figure_text, grouped, label_of, order
from steadybench.views.html.goals import memory_metric
from steadybench.views.sweep import latency_text, setting_text

_COLUMNS = [row for row in METRICS.values() if row.column or row.name == "generate.itl"]  # a page has room for it
_TIMES = [row.name for row in _COLUMNS if row.unit not in ("", "B", "share")]
_MEMORY = [row.name for row in _COLUMNS if row.unit == "B"]
_SHARES = [row.name for row in _COLUMNS if row.unit == "share"]


def _drawn(figure: Figure) -> list[float | None]:
    return [x if x is None else float(f"{x:.10g}") for x in (figure.value, *(figure.bounds or (None, None)))]


class Overview:
    def __init__(self, points: Points) -> None:
        self._points = points
        self._units = {name: figure.unit for entry in points.all for name, figure in entry.figures.items()}
        self._scores = [name for name in self._units if is_score(name)]
        self.columns = [name for name in (LATENCY, *_TIMES, *self._scores, *_MEMORY, *_SHARES) if name in self._units]
        self._metrics = [*self.columns, *(name for name in self._units if name not in (*self.columns, *LATENCIES))]
        self._values = {
            key: {order(entry.row.setting(key)): entry.row.setting(key) for entry in points.all} for key in points.keys
        }
        self._places = {key: {rank: i for i, rank in enumerate(sorted(seen))} for key, seen in self._values.items()}

    def _place(self, entry: Entry, key: str) -> int:
        return self._places[key][order(entry.row.setting(key))]

    def keys(self) -> list[dict[str, Any]]:
        """Each swept key with its values in order. A point names a value by its place among them."""
        keys = []
        for key, seen in self._values.items():
            values = [seen[rank] for rank in sorted(seen)]
            texts = ["unset" if value is None else setting_text(value) for value in values]
            numbers = values if all(type(value) in (int, float) for value in values) else None
            keys.append({"key": key, "name": self._points.names[key], "values": texts, "numbers": numbers})
        return keys

    def metrics(self) -> dict[str, dict[str, Any]]:
        return {
            name: {
                "label": label_of(name),
                "unit": "share" if definition(name).percent else self._units[name],
                "higher": definition(name).higher_is_better,
            }
            for name in self._metrics
        }

    def _cell(self, entry: Entry, name: str) -> str:
        if name not in entry.figures:
            return ""
        figure = entry.figures[name]
        text = latency_text(figure) if name == LATENCY else figure_text(name, figure)
        return text.removesuffix(f" {figure.unit}") if "/" in figure.unit else text

    def points(self) -> list[dict[str, Any]]:
        """`work` numbers the sets of rivals, and `inputs` the sets that differ at most in their model too."""
        points, everyone = self._points, self._points.all
        works = {work: index for index, work in enumerate(grouped(everyone, lambda entry: entry.work))}
        inputs = {work: index for index, work in enumerate(grouped(everyone, self._examples))}
        shapes = [key for key in points.work_keys if not key.startswith(("model.", "backend.model_kwargs."))]
        return [
            {
                "number": entry.number,
                "label": points.label(entry),
                "status": entry.row.status,
                "keys": [self._place(entry, key) for key in points.keys],
                "work": [works[entry.work], points.label(entry, points.work_keys)],
                "inputs": [inputs[self._examples(entry)], points.label(entry, shapes)],
                "figures": {name: _drawn(entry.figures[name]) for name in self._metrics if name in entry.figures},
                "cells": [self._cell(entry, name) for name in self.columns],
                "trials": len(entry.row.latency.trials if entry.row.latency else ()) or 1,
                "bounds": entry.bounds,
                "warnings": list(dict.fromkeys(notice["code"] for notice in entry.row.warnings)),
            }
            for entry in everyone
        ]

    @staticmethod
    def _examples(entry: Entry) -> tuple[Any, ...]:
        return *entry.work[1:], entry.scored and entry.scored.work.inputs

    def views(self) -> dict[str, Any]:
        """The charts that the data supports, each with the metrics that it can show, the default first."""
        timed = [entry for entry in self._points.ok if LATENCY in entry.figures]

        def shared(names: list[str], entries: list[Entry], least: int = 2) -> list[str]:
            return [name for name in names if sum(name in entry.figures for entry in entries) >= least]

        fair = memory_metric(timed)
        memory = list(dict.fromkeys([fair, "memory.weights", "memory.working"])) if fair else []
        swept = self._points.differing(self._points.ok)
        return {
            "scaling": shared(self._metrics, self._points.ok) if swept else [],
            "memory": shared(memory, timed),
            "quality": shared(self._scores, timed),
            "efficiency": shared(_SHARES, self._points.ok, 1),
        }

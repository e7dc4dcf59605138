"""Scores and drift, as metrics."""

from steadybench.analysis.definition import Definition

METRICS: dict[str, Definition] = {}

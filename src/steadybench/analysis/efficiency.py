"""The work of a call over its time, and that as a share of the machine's limits."""

from steadybench.analysis.definition import Definition

METRICS: dict[str, Definition] = {}

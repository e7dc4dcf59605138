"""A point's scores and drift."""

from steadybench.render.document import Document
from steadybench.result import Result


def describe(result: Result) -> Document:
    return []

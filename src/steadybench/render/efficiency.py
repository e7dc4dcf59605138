"""How near a point runs to the machine's limits."""

from steadybench.render.document import Document
from steadybench.result import Result


def describe(result: Result) -> Document:
    return []

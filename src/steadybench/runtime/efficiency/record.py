"""Adds the work of a call to a rank's record."""

from typing import TYPE_CHECKING

from steadybench.result import Rank

if TYPE_CHECKING:
    from steadybench.runtime.scenarios.inference import Inference


def record_work(scenario: "Inference", record: Rank) -> None:
    pass

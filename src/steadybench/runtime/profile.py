"""A profile of one call, taken after the timed ones."""

from typing import TYPE_CHECKING

from steadybench.result import Rank

if TYPE_CHECKING:
    from steadybench.runtime.scenarios.inference import Inference


def record_profile(scenario: "Inference", record: Rank) -> None:
    pass

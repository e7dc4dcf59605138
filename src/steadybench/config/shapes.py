"""The size of a call's inputs."""

from dataclasses import dataclass
from typing import ClassVar

from steadybench.config.schema import Section, option
from steadybench.config.values import at_least


def _share(value: float) -> float:
    if not 0 <= value < 1:
        raise ValueError("It is a share of the batch: 0 or more, and below 1.")
    return value


@dataclass(kw_only=True)
class InputShapes(Section):
    """The size of the random inputs. One that is left unset comes from the task and the model."""

    prefix: ClassVar[str] = "scenario.input_shapes."

    batch_size: int = option(1, "Samples in one call.", at_least(1))
    sequence_length: int | None = option(
        None, "Tokens in a row, padding included: 32 for generation, else 128, within the model's context.", at_least(1)
    )
    padding: float = option(0.0, "The share of the batch's positions that is padding.", _share)

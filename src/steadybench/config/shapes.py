"""The size of a call's inputs."""

from dataclasses import dataclass
from typing import ClassVar

from steadybench.config.schema import Section, option
from steadybench.config.values import at_least, positive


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
        None,
        "Text tokens in a row, padding included: 32 for a task that generates, else 128, within the model's context.",
        at_least(1),
    )
    padding: float = option(0.0, "The share of the batch's positions that is padding, for text or audio.", _share)
    decoder_sequence_length: int | None = option(
        None, "Decoder tokens in a forward call of an encoder-decoder. `sequence_length` by default.", at_least(1)
    )
    num_choices: int | None = option(None, "Answers to each multiple-choice question. 4 by default.", at_least(1))
    height: int | None = option(None, "Of an image, in pixels. The processor's or the model's by default.", at_least(1))
    width: int | None = option(None, "Of an image, in pixels. The processor's or the model's by default.", at_least(1))
    num_channels: int | None = option(None, "Of an image. If set, a model with another number is refused.", at_least(1))
    num_images: int | None = option(
        None, "Images in each prompt of a vision-language model. 1 by default.", at_least(1)
    )
    audio_seconds: float | None = option(None, "The length of a clip: 10, or the model's fixed length.", positive)
    nb_max_frames: int | None = option(None, "The length of a clip in spectrogram frames instead.", at_least(1))
    feature_size: int | None = option(
        None, "Numbers in a spectrogram frame. If set, a model with another number is refused.", at_least(1)
    )

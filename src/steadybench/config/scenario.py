"""What is measured, and for how long."""

import os
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar

from steadybench.config.dataset import local_path
from steadybench.config.schema import Group, Notices, Role, Section, checked, count, not_applicable, option
from steadybench.config.values import at_least, one_of, positive, share
from steadybench.core.errors import Unsupported

if TYPE_CHECKING:
    from steadybench.config.experiment import Experiment

NEW_TOKENS = 32
_LENGTH_KEYS = ("max_new_tokens", "min_new_tokens")
_ENDS_EARLY = ("max_length", "min_length", "max_time", "stop_strings", "stopping_criteria")
effort = partial(option, role=Role.EFFORT)


def _warmup(value: int | str) -> int | str:
    if str(value).lower() == "auto":
        return "auto"
    if isinstance(value, str) or value < 0:
        raise ValueError("Valid choices: auto, or a whole number from 0.")
    return value


def _generate_kwargs(kwargs: dict[str, Any]) -> dict[str, Any]:
    for key in kwargs.keys() & _LENGTH_KEYS:
        kwargs[key] = checked(f"scenario.generate_kwargs.{key}", kwargs[key], int, at_least(1))
    return kwargs


def refuse_random_weights(experiment: "Experiment", what: str) -> None:
    if setting := experiment.model.random_because(experiment):
        raise Unsupported(
            f"{what} needs trained weights, and {setting} gives random ones. Use a checkpoint's weights instead."
        )


@dataclass(kw_only=True)
class InputShapes(Section):
    """The size of the random inputs. One that is left unset comes from the task and the model."""

    prefix: ClassVar[str] = "scenario.input_shapes."

    batch_size: int = count(1, "Samples in one call.")
    sequence_length: int | None = count(
        None,
        "Text tokens in a row, padding included: 32 for a task that generates, else 128, within the model's context.",
    )
    padding: float = option(0.0, "The share of the batch's positions that is padding, for text or audio.", share)
    decoder_sequence_length: int | None = count(
        None, "Decoder tokens in a forward call of an encoder-decoder. `sequence_length` by default."
    )
    num_choices: int | None = count(None, "Answers to each multiple-choice question. 4 by default.")
    height: int | None = count(None, "Of an image, in pixels. The processor's or the model's by default.")
    width: int | None = count(None, "Of an image, in pixels. The processor's or the model's by default.")
    num_channels: int | None = count(None, "Of an image. If set, a model with another number is refused.")
    num_images: int | None = count(None, "Images in each prompt of a vision-language model. 1 by default.")
    audio_seconds: float | None = option(None, "The length of a clip: 10, or the model's fixed length.", positive)
    nb_max_frames: int | None = count(None, "The length of a clip in spectrogram frames instead.")
    feature_size: int | None = count(
        None, "Numbers in a spectrogram frame. If set, a model with another number is refused."
    )


@dataclass(kw_only=True)
class ScenarioConfig(Group):
    prefix: ClassVar[str] = "scenario."
    default_choice: ClassVar[str] = "inference"
    implementation: ClassVar[str]  # the dotted path of its runtime class, which only a worker imports

    trials: int = effort(1, "Fresh processes for each point. Two or more give an interval.", at_least(1))


@dataclass(kw_only=True)
class InferenceConfig(ScenarioConfig):
    """Times forward or generate calls on random inputs, and measures their memory."""

    implementation: ClassVar[str] = "steadybench.scenarios.inference.Inference"

    _target_: str = "steadybench.config.scenario.InferenceConfig"
    name: str = "inference"

    method: str = option(
        "auto", "`forward` or `generate`. `auto` generates when the task does.", one_of("auto", "forward", "generate")
    )
    input_shapes: InputShapes = option(InputShapes, "The size of the inputs; see below.")
    new_tokens: int | None = option(
        None,
        "Exactly this many tokens are generated. `generate_kwargs.max_new_tokens` and `min_new_tokens` set it too.",
        at_least(1),
        implied=NEW_TOKENS,
    )
    warmup_runs: int | str = effort(
        "auto", "Calls between the first call and the timed ones. `auto` goes on until the timings are steady.", _warmup
    )
    iterations: int = effort(10, "The fewest timed calls in a trial.", at_least(1))
    duration: float = effort(3.0, "The fewest seconds of timed calls. 0 gives exactly `iterations`.", at_least(0))
    latency: bool = effort(True, "Time the calls.")
    memory: bool = effort(True, "Measure memory, in a pass of its own.")
    efficiency: bool = effort(
        True, "Count a call's operations and bytes, and give them as shares of this machine's limits."
    )
    profile: bool = effort(
        False, "Profile one more call, apart from the timed ones: a trace and the costliest operators."
    )
    drift: bool = effort(
        False, "Compare the outputs on real text with the plain float32 model's; see [quality](quality.md)."
    )
    drift_data: str | None = option(
        None,
        "For `drift`: a text file with a passage on each line, or a folder of images. A built-in text.",
        local_path,
    )
    energy: bool = effort(False, "Energy is not measured. True lists it as unavailable, with the reason.")
    forward_kwargs: dict[str, Any] = option(dict, "Passed to each forward call.")
    generate_kwargs: dict[str, Any] = option(
        dict, "Passed to each generate call. Decoding is greedy unless they say otherwise.", _generate_kwargs
    )

    def resolve(self) -> Notices:
        if not (self.latency or self.memory):
            raise Unsupported("scenario.latency and scenario.memory are both false. Set at least one to true.")
        for key in (key for key in _ENDS_EARLY if self.generate_kwargs.get(key) is not None):
            raise Unsupported(
                f"scenario.generate_kwargs.{key} is refused, because every call must generate the same number of "
                "tokens. Use scenario.new_tokens instead."
            )
        lengths = {f"generate_kwargs.{key}": self.generate_kwargs.get(key) for key in _LENGTH_KEYS}
        given = {key: number for key, number in {"new_tokens": self.new_tokens, **lengths}.items() if number}
        if len(set(given.values())) > 1:
            listed = " and ".join(f"scenario.{key}={number}" for key, number in given.items())
            raise Unsupported(f"{listed} differ, and a call generates one exact number of tokens. Keep one.")
        self.new_tokens = next(iter(given.values()), NEW_TOKENS)
        if not self.latency:
            yield from self.unused("iterations", "duration", because="scenario.latency is false")
        if self.drift_data and not self.drift:
            yield not_applicable("scenario.drift_data", "scenario.drift is false")
        elif self.drift_data and not os.path.exists(self.drift_data):
            raise Unsupported(
                f"scenario.drift_data={self.drift_data} was not found from {os.getcwd()}. Check the path."
            )

    def resolve_with(self, experiment: "Experiment") -> Notices:
        if self.drift:
            refuse_random_weights(experiment, "scenario.drift")
        yield from ()

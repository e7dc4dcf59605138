"""What is measured, and for how long."""

import os
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar

from steadybench.config.dataset import DatasetConfig, encoding_name, local_path, one_character
from steadybench.config.schema import Group, Notices, Role, Section, checked, count, option
from steadybench.config.values import at_least, one_of, positive, rule, share
from steadybench.core.errors import Unsupported

if TYPE_CHECKING:
    from steadybench.config.experiment import Experiment

NEW_TOKENS = 32
_LENGTH_KEYS = ("max_new_tokens", "min_new_tokens")
_ENDS_EARLY = ("max_length", "min_length", "max_time", "stopping_criteria")
_MOST_ROWS, _LARGEST_FILE = 100_000, 2**31
_OF_INPUTS = ("input_order", "input_rows", "input_columns", "input_encoding", "input_delimiter", "input_examples")
_rows = rule(lambda rows: 1 <= rows <= _MOST_ROWS, f"Give a number from 1 to {_MOST_ROWS:,}.")
_columns = rule(lambda names: len(names) in (1, 2), "Name one column, or two for pairs of texts.")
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


def _require_present(key: str, path: str) -> None:
    if not os.path.exists(path):
        raise Unsupported(f"scenario.{key}={path} was not found from {os.getcwd()}. Check the path.")


def refuse_random_weights(experiment: "Experiment", what: str) -> None:
    if setting := experiment.model.random_because(experiment):
        raise Unsupported(
            f"{what} needs trained weights, and {setting} gives random ones. Use a checkpoint's weights instead."
        )


@dataclass(kw_only=True)
class InputShapes(Section):
    """The size of the random inputs. One that is left unset comes from the task and the model.

    With `scenario.inputs` only `batch_size` applies, and `sequence_length` as the most tokens that a row keeps.
    """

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
    shares_work: ClassVar[bool] = False  # among the ranks of a trial, whatever the backend does

    trials: int = effort(1, "Fresh processes for each point. Two or more give an interval.", at_least(1))
    energy: bool = effort(False, "Read the hardware's counters of [energy](energy.md), in a pass of its own.")
    energy_duration: float = effort(5.0, "The fewest seconds of that pass. Slow counters make it longer.", positive)

    def resolve(self) -> Notices:
        if not self.energy:
            yield from self.unused("energy_duration", because="scenario.energy is false")


@dataclass(kw_only=True)
class TimedConfig(ScenarioConfig):
    """The keys of every scenario that times one call again and again."""

    lists = ("input_columns",)

    input_shapes: InputShapes = option(InputShapes, "The size of the inputs; see below.")
    inputs: str | None = option(
        None, "A file of texts or chats, or a folder of images or audio; see [inputs](inputs.md).", local_path
    )
    input_order: str = option(
        "file", "Batch the rows in the order of the `file`, or `sorted` by length.", one_of("file", "sorted")
    )
    input_rows: int | None = option(
        None, "The most rows to use; a larger file is sampled. 1,000 for forward calls on text, else 100.", _rows
    )
    input_columns: list[str] | None = option(
        None, "The column to read, or two for pairs. Usual names, such as `text`, are found without it.", _columns
    )
    input_encoding: str | None = option(None, "Of a file that is not UTF-8, UTF-16 or UTF-32.", encoding_name)
    input_delimiter: str | None = option(None, "Of a CSV file: a character, or `tab`.", one_character)
    input_examples: int = effort(
        0, "Keep the text of this many rows in the result, as the model was given it.", at_least(0)
    )
    warmup_runs: int | str = effort(
        "auto", "Calls between the first call and the timed ones. `auto` goes on until the timings are steady.", _warmup
    )
    iterations: int = effort(10, "The fewest timed calls in a trial. `inputs` are run in whole passes.", at_least(1))
    duration: float = effort(3.0, "The fewest seconds of timed calls. 0 gives exactly `iterations`.", at_least(0))
    latency: bool = effort(True, "Time the calls.")
    memory: bool = effort(True, "Measure memory, in a pass of its own.")
    efficiency: bool = effort(
        True, "Count a call's operations and bytes, and give them as shares of this machine's limits."
    )
    profile: bool = effort(
        False, "Profile one more call, apart from the timed ones: a trace and the costliest operators."
    )
    forward_kwargs: dict[str, Any] = option(dict, "Passed to each forward call.")

    @property
    def datasets(self) -> list[DatasetConfig]:
        """The data that it reads."""
        return [DatasetConfig(path=self.inputs)] if self.inputs else []

    def resolve(self) -> Notices:
        if not (self.latency or self.memory or self.energy):
            raise Unsupported("scenario.latency and scenario.memory are both false. Set at least one to true.")
        yield from super().resolve()
        if not self.latency:
            yield from self.unused("iterations", "duration", because="scenario.latency is false")
        if self.inputs is None:
            yield from self.unused(*_OF_INPUTS, because="scenario.inputs is not set")
            return
        _require_present("inputs", self.inputs)
        if not (os.path.isfile(self.inputs) or os.path.isdir(self.inputs)):
            raise Unsupported(f"scenario.inputs={self.inputs} is a stream, and each trial reads it. Save it to a file.")
        if (size := os.path.getsize(self.inputs)) > _LARGEST_FILE:
            raise Unsupported(
                f"scenario.inputs={self.inputs} holds {size / 2**30:.1f} GiB, and the limit is "
                f"{_LARGEST_FILE // 2**30} GiB. Give a part of it."
            )


@dataclass(kw_only=True)
class InferenceConfig(TimedConfig):
    """Times forward or generate calls on random inputs or your own, and measures their memory."""

    implementation: ClassVar[str] = "steadybench.scenarios.inference.Inference"
    order = (
        *("trials", "method", "input_shapes", "inputs", *_OF_INPUTS, "stop", "new_tokens", "warmup_runs", "iterations"),
        *("duration", "latency", "memory", "efficiency", "profile", "drift", "drift_data", "drift_reference", "energy"),
    )

    _target_: str = "steadybench.config.scenario.InferenceConfig"
    name: str = "inference"

    method: str = option(
        "auto", "`forward` or `generate`. `auto` generates when the task does.", one_of("auto", "forward", "generate")
    )
    stop: str = option(
        "length",
        "`length` generates exactly `new_tokens`. `natural` lets each row end by itself before that.",
        one_of("length", "natural"),
    )
    new_tokens: int | None = option(
        None,
        "The tokens to generate; see `stop`. `generate_kwargs.max_new_tokens` and `min_new_tokens` set it too.",
        at_least(1),
        implied=NEW_TOKENS,
    )
    drift: bool = effort(
        False, "Compare the outputs on real text with the plain float32 model's; see [quality](quality.md)."
    )
    drift_data: str | None = option(
        None,
        "For `drift`: a text file with a passage on each line, or a folder of images. `inputs`, or a built-in text.",
        local_path,
    )
    drift_reference: str | None = option(
        None, "For `drift`: the original of a checkpoint that is quantized already, by name or folder.", local_path
    )
    generate_kwargs: dict[str, Any] = option(
        dict, "Passed to each generate call. Decoding is greedy unless they say otherwise.", _generate_kwargs
    )

    @property
    def datasets(self) -> list[DatasetConfig]:
        return super().datasets + ([DatasetConfig(path=self.drift_data)] if self.drift and self.drift_data else [])

    def resolve(self) -> Notices:
        self._resolve_length()
        yield from super().resolve()
        if not self.drift:
            yield from self.unused("drift_data", "drift_reference", because="scenario.drift is false")
        elif self.drift_data is not None:
            _require_present("drift_data", self.drift_data)

    def _resolve_length(self) -> None:
        is_natural = self.stop == "natural"
        refused = _ENDS_EARLY if is_natural else (*_ENDS_EARLY, "stop_strings")
        for key in (key for key in refused if self.generate_kwargs.get(key) is not None):
            step = "Add scenario.stop=natural" if key == "stop_strings" else "Use scenario.new_tokens instead"
            raise Unsupported(
                f"scenario.generate_kwargs.{key} is refused, because every call must generate the same number of "
                f"tokens. {step}."
            )
        keys = _LENGTH_KEYS[:1] if is_natural else _LENGTH_KEYS
        lengths = {f"generate_kwargs.{key}": self.generate_kwargs.get(key) for key in keys}
        given = {key: number for key, number in {"new_tokens": self.new_tokens, **lengths}.items() if number}
        if len(set(given.values())) > 1:
            listed = " and ".join(f"scenario.{key}={number}" for key, number in given.items())
            raise Unsupported(f"{listed} differ, and a call generates one exact number of tokens. Keep one.")
        self.new_tokens = next(iter(given.values()), NEW_TOKENS)
        if (fewest := self.generate_kwargs.get("min_new_tokens") or 0) > self.new_tokens:
            raise Unsupported(
                f"scenario.generate_kwargs.min_new_tokens={fewest} is more than scenario.new_tokens={self.new_tokens}. "
                "Raise scenario.new_tokens."
            )

    def resolve_with(self, experiment: "Experiment") -> Notices:
        if self.drift:
            refuse_random_weights(experiment, "scenario.drift")
        yield from ()

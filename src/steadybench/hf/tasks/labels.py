"""What each task's loss needs beside the inputs. Classes are random, and a text is its own target."""

from collections.abc import Callable
from typing import Any

import numpy as np

from steadybench.core.errors import Unsupported
from steadybench.hf.models.source import Source
from steadybench.hf.tasks.inputs import Array, Inputs

IGNORED = -100  # transformers' label for a position that adds nothing to the loss
_MASKED_SHARE = 0.15
_SAMPLES_A_LETTER, _FRAMES_A_LETTER = 4000, 25  # of speech
_BOXES = 3
Labeller = Callable[[Inputs, Any, np.random.Generator], dict[str, Any]]  # the inputs and the model's config


def _real(inputs: Inputs) -> Array:
    return inputs.get("attention_mask", np.ones_like(inputs["input_ids"])).astype(bool)


def _rows(inputs: Inputs) -> int:
    return len(next(iter(inputs.values())))


def _next_tokens(inputs: Inputs, config: Any, random: np.random.Generator) -> Inputs:
    if (given := inputs.get("decoder_input_ids")) is not None:  # its labels come shifted
        return {"labels": np.roll(given, -1, axis=1)}
    ids, real = inputs["input_ids"], _real(inputs)
    # The model shifts them. Padding predicts nothing, and an image's placeholders are not predicted.
    taught = real & np.roll(real, 1, axis=1) & (ids != getattr(config, "image_token_id", None))
    if not taught[:, 1:].any():
        raise Unsupported(
            "A batch has no row of two tokens or more, so it holds no next token to learn. Use longer rows, or a "
            "larger scenario.input_shapes.batch_size."
        )
    return {"labels": np.where(taught, ids, IGNORED)}


def _masked_tokens(inputs: Inputs, config: Any, random: np.random.Generator) -> Inputs:
    real = _real(inputs)
    taught = real & (random.random(real.shape) < _MASKED_SHARE)
    taught[np.arange(len(real)), real.argmax(axis=1)] = True
    return {"labels": np.where(taught, inputs["input_ids"], IGNORED)}


def _classes(inputs: Inputs, config: Any, random: np.random.Generator) -> Inputs:
    rows, count, kind = _rows(inputs), config.num_labels, getattr(config, "problem_type", None)
    if kind == "multi_label_classification":
        return {"labels": random.integers(0, 2, (rows, count)).astype(np.float32)}
    if kind == "regression" or (kind is None and count == 1):
        return {"labels": random.standard_normal((rows, count), dtype=np.float32)}
    return {"labels": random.integers(0, count, rows)}


def _tags(inputs: Inputs, config: Any, random: np.random.Generator) -> Inputs:
    real = _real(inputs)
    return {"labels": np.where(real, random.integers(0, config.num_labels, real.shape), IGNORED)}


def _spans(inputs: Inputs, config: Any, random: np.random.Generator) -> Inputs:
    ends = np.sort([random.choice(np.flatnonzero(row), 2) for row in _real(inputs)])
    return {"start_positions": ends[:, 0].copy(), "end_positions": ends[:, 1].copy()}


def _choices(inputs: Inputs, config: Any, random: np.random.Generator) -> Inputs:
    rows, choices, _ = inputs["input_ids"].shape
    return {"labels": random.integers(0, choices, rows)}


def _letters(inputs: Inputs, config: Any, random: np.random.Generator) -> Inputs:
    """Far fewer than a row has frames, or CTC's loss would be infinite."""
    clips = inputs.get("input_values", inputs.get("input_features"))
    assert clips is not None
    lengths = inputs.get("attention_mask", np.ones(clips.shape[:2], np.int64)).sum(axis=1)
    counts = np.maximum(1, lengths // (_SAMPLES_A_LETTER if clips.ndim == 2 else _FRAMES_A_LETTER))
    letters = [letter for letter in range(config.vocab_size) if letter != config.pad_token_id]  # which is the blank
    drawn = random.choice(letters, (len(clips), counts.max()))
    return {"labels": np.where(np.arange(counts.max()) < counts[:, None], drawn, IGNORED)}


def _boxes(inputs: Inputs, config: Any, random: np.random.Generator) -> dict[str, Any]:
    """Each is a centre and a size, as shares of the image."""

    def objects() -> Inputs:
        boxes = random.uniform(0.25, 0.5, (_BOXES, 4)).astype(np.float32)
        return {"class_labels": random.integers(0, config.num_labels, _BOXES), "boxes": boxes}

    return {"labels": [objects() for _ in range(_rows(inputs))]}


_BY_AUTO_CLASS: dict[str, Labeller] = {
    **dict.fromkeys(("CausalLM", "Seq2SeqLM", "SpeechSeq2Seq", "ImageTextToText"), _next_tokens),
    **dict.fromkeys(("SequenceClassification", "ImageClassification", "AudioClassification"), _classes),
    "MaskedLM": _masked_tokens,
    "TokenClassification": _tags,
    "QuestionAnswering": _spans,
    "MultipleChoice": _choices,
    "CTC": _letters,
    "ObjectDetection": _boxes,
}


def labeller(source: Source) -> Callable[[Inputs], dict[str, Any]]:
    """Gives the labels of one batch after another. Refuses a task that has no loss."""
    if not (make := _BY_AUTO_CLASS.get(source.task.auto_class.removeprefix("AutoModelFor"))):
        raise Unsupported(
            f"The task {source.task.name} has no loss, so it cannot be trained. Set backend.task to one with a head, "
            "such as text-classification or image-classification; or give a loss of your own through model=custom."
        )
    random = np.random.default_rng([source.session.experiment.backend.seed, 1])  # not the inputs' own numbers
    return lambda inputs: make(inputs, source.task_config, random)


def tokens_in(inputs: Inputs) -> int:
    """Without padding; 0 where the model reads no text."""
    return int(_real(inputs).sum()) if "input_ids" in inputs else 0

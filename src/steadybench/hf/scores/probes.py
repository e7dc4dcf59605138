"""The inputs on which a model is compared with its float32 form."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import cycle
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from steadybench.config.dataset import DatasetConfig
from steadybench.config.scenario import InferenceConfig
from steadybench.core.errors import Unsupported
from steadybench.hf.data import cells, splits
from steadybench.hf.data.examples import Examples
from steadybench.hf.data.tokens import Tokens
from steadybench.hf.models.source import Source
from steadybench.hf.tasks.inputs import InputMaker, Inputs
from steadybench.hf.tasks.processors import Processors
from steadybench.hf.tasks.registry import Task
from steadybench.measure.engine import Workload
from steadybench.measure.session import Session

BUILT_IN = Path(__file__).with_name("passages.txt")
_MOST_TOKENS, _MOST_IMAGES, _LONGEST = 8192, 256, 512
_RANDOM_INPUTS = 8
_MASK_EVERY = 5
_QUESTIONS = ("Who or what is this about?", "What happened?", "Where?", "When?")


class Timed(NamedTuple):
    """The model that is timed, and its call."""

    session: Session
    source: Source
    task: Task
    workload: Workload


@dataclass
class Probe:
    inputs: Inputs  # a batch of one
    positions: list[int] | None = None  # the only tokens whose predictions count


class _DriftData(DatasetConfig):
    prefix = "scenario.drift_data's "


def _as_task_input(timed: Timed, tokens: Tokens, text: str, question: str) -> tuple[list[Probe], bool]:
    task = timed.task.name
    piece, was_cut = tokens.cut(question, text) if task == "question-answering" else tokens.cut(text)
    inputs = {name: array[None] for name, array in piece.inputs.items()}
    ids = inputs["input_ids"]
    if task == "text2text-generation":  # the decoder is led through the same text
        owners = (timed.source.generation_settings, tokens.config.to_dict())
        named = (owner.get(key) for key in ("decoder_start_token_id", "pad_token_id") for owner in owners)
        start = next((token for token in named if token is not None), 0)
        inputs["decoder_input_ids"] = np.concatenate([[[start]], ids[:, :-1]], axis=1)
    if task != "fill-mask" or tokens.tokenizer.mask_token_id is None:
        return [Probe(inputs)], was_cut
    # A token that the model can see is merely copied, so each is masked in its turn.
    ordinary = np.flatnonzero(~np.isin(ids[0], tokens.tokenizer.all_special_ids))
    probes = []
    for hidden in (ordinary[first::_MASK_EVERY] for first in range(min(_MASK_EVERY, len(ordinary)))):
        masked = ids.copy()
        masked[0, hidden] = tokens.tokenizer.mask_token_id
        probes.append(Probe(inputs | {"input_ids": masked}, hidden.tolist()))
    return probes or [Probe(inputs)], was_cut


def _texts(timed: Timed, path: str) -> Iterator[list[Probe]]:
    session, dataset = timed.session, _DriftData(path=path)
    tokens = Tokens(Processors(session, timed.source), timed.source, timed.task, None)
    tokens.length = min(tokens.length, _LONGEST)
    table = splits.read(session, dataset, "text-generation")
    texts = list(filter(None, table.cells(table.inputs("text-generation")[0], cells.passage)))
    used = cut = 0
    for done, (text, question) in enumerate(zip(texts, cycle(_QUESTIONS))):
        if used >= _MOST_TOKENS:
            _only_some(timed, f"{done} of the {len(texts)} passages, which hold {used:,} tokens")
            break
        probes, was_cut = _as_task_input(timed, tokens, text, question)
        used, cut = used + probes[0].inputs["input_ids"].size, cut + was_cut
        yield probes
    if cut:
        session.warn(
            "truncated", f"{cut} passages were cut to {tokens.length} tokens for the drift. Use shorter lines."
        )


def _images(timed: Timed, path: str) -> Iterator[list[Probe]]:
    dataset = _DriftData(path=path)
    table = splits.read(timed.session, dataset, "image-classification")
    examples = Examples(timed.session, timed.source, timed.task, table)
    if len(table) > _MOST_IMAGES:
        _only_some(timed, f"{_MOST_IMAGES} of the {len(table)} images")
    for index in range(min(len(table), _MOST_IMAGES)):
        yield [Probe({name: array[None] for name, array in examples.pieces(index)[0].inputs.items()})]


def _only_some(timed: Timed, which: str) -> None:
    message = f"The drift is measured on the first {which}, to keep its reference small."
    timed.session.warn("rows_skipped", f"{message} scenario=evaluation takes data of any size.")


def _random(timed: Timed, config: InferenceConfig, takes_images: bool) -> Iterator[list[Probe]]:
    step = "Give scenario.drift_data a folder of images" if takes_images else "Take it as a rough sign"
    timed.session.warn(
        "drift_on_noise",
        f"Text alone is no input for {timed.task.name}, so the drift is measured on random inputs, where it may "
        f"differ from that on real ones. {step}.",
    )
    quiet = replace(timed.session, warnings=[])  # the timed inputs have said all there is to say of the shapes
    maker = InputMaker(quiet, timed.source, replace(config.input_shapes, batch_size=1, padding=0.0), 0)
    for _ in range(_RANDOM_INPUTS):
        yield [Probe(maker.make(timed.task))]


def choose(timed: Timed, config: InferenceConfig) -> tuple[list[list[Probe]], str]:
    """The probes of each example, and where they came from."""
    taken: Any = timed.workload.inputs.keys()
    takes_images = taken == {"pixel_values"} and not timed.task.generates
    takes_text = "input_ids" in taken and all(array.ndim == 2 for array in timed.workload.inputs.values())
    if takes_text and timed.task.name == "feature-extraction":
        takes_text = "decoder_input_ids" not in taken
    if takes_text:
        found = list(_texts(timed, config.drift_data or str(BUILT_IN)))
        if not found:
            raise Unsupported(f"scenario.drift_data={config.drift_data} holds no text. Check the file.")
        return found, config.drift_data or "the built-in text"
    if takes_images and config.drift_data:
        return list(_images(timed, config.drift_data)), config.drift_data
    if config.drift_data:
        timed.session.note("scenario.drift_data", f"the inputs of {timed.task.name} cannot be read from it")
    return list(_random(timed, config, takes_images)), "random inputs"

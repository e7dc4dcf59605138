"""How far a point's outputs are from those of the plain float32 model, which is run once and cached."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from itertools import cycle
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from steadybench.config.dataset import DatasetConfig
from steadybench.config.scenario import InferenceConfig
from steadybench.config.schema import locate
from steadybench.core import cache
from steadybench.core.errors import Unsupported
from steadybench.hf.data import cells, splits
from steadybench.hf.data.examples import Examples, Tokens
from steadybench.hf.data.splits import digest
from steadybench.hf.models.hub import HUB_KEYS
from steadybench.hf.models.source import Source
from steadybench.hf.scores import record
from steadybench.hf.tasks.inputs import InputMaker
from steadybench.hf.tasks.processors import Processors
from steadybench.measure.engine import Arrays, Engine, Workload
from steadybench.measure.session import Progress, Session
from steadybench.system import environment

_BUILT_IN = Path(__file__).with_name("passages.txt")
_MOST_TOKENS, _MOST_IMAGES, _LONGEST = 8192, 256, 512
_RANDOM_INPUTS = 8
_MASK_EVERY = 5
_QUESTIONS = ("Who or what is this about?", "What happened?", "Where?", "When?")
# Of a large vocabulary, the reference keeps its likeliest tokens, and all the others count as one.
KEPT_CLASSES = 1024
_MAIN_OUTPUTS = ("logits", "last_hidden_state")


class Probe(NamedTuple):
    inputs: Arrays  # a batch of one
    positions: Sequence[int] = ()  # if any, the only tokens whose predictions count


class _DriftData(DatasetConfig):
    prefix = "scenario.drift_data's "


def _as_task_input(source: Source, tokens: Tokens, text: str, question: str) -> tuple[list[Probe], bool]:
    task = source.task.name
    piece, was_cut = tokens.cut(question, text) if task == "question-answering" else tokens.cut(text)
    inputs = {name: array[None] for name, array in piece.inputs.items()}
    ids = inputs["input_ids"]
    if task == "text2text-generation":  # the decoder is led through the same text
        owners = (source.generation_settings, source.task_config.to_dict())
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


def _texts(source: Source, path: str) -> Iterator[list[Probe]]:
    session = source.session
    tokens = Tokens(Processors(session, source), source, None)
    tokens.length = min(tokens.length, _LONGEST)
    table = splits.read(session, _DriftData(path=path), "text-generation")
    texts = list(filter(None, table.cells(table.inputs("text-generation")[0], cells.passage)))
    used = cut = 0
    for done, (text, question) in enumerate(zip(texts, cycle(_QUESTIONS))):
        if used >= _MOST_TOKENS:
            _only_some(session, f"{done} of the {len(texts)} passages, which hold {used:,} tokens")
            break
        probes, was_cut = _as_task_input(source, tokens, text, question)
        used, cut = used + probes[0].inputs["input_ids"].size, cut + was_cut
        yield probes
    if cut:
        session.warn(
            "truncated", f"{cut} passages were cut to {tokens.length} tokens for the drift. Use shorter lines."
        )


def _images(source: Source, path: str) -> Iterator[list[Probe]]:
    table = splits.read(source.session, _DriftData(path=path), "image-classification")
    examples = Examples(source, table)
    if len(table) > _MOST_IMAGES:
        _only_some(source.session, f"{_MOST_IMAGES} of the {len(table)} images")
    for index in range(min(len(table), _MOST_IMAGES)):
        yield [Probe({name: array[None] for name, array in examples.pieces(index)[0].inputs.items()})]


def _only_some(session: Session, which: str) -> None:
    message = f"The drift is measured on the first {which}, to keep its reference small."
    session.warn("rows_skipped", f"{message} scenario=evaluation takes data of any size.")


def _random(source: Source, config: InferenceConfig, takes_images: bool) -> Iterator[list[Probe]]:
    step = "Give scenario.drift_data a folder of images" if takes_images else "Take it as a rough sign"
    source.session.warn(
        "drift_on_noise",
        f"Text alone is no input for {source.task.name}, so the drift is measured on random inputs, where it may "
        f"differ from that on real ones. {step}.",
    )
    quiet = replace(source.session, warnings=[])  # the timed inputs have said all there is to say of the shapes
    maker = InputMaker(quiet, source, replace(config.input_shapes, batch_size=1, padding=0.0), 0)
    for _ in range(_RANDOM_INPUTS):
        yield [Probe(maker.make())]


def _choose(source: Source, workload: Workload, config: InferenceConfig) -> tuple[list[list[Probe]], str]:
    """The probes of each example, and where they came from."""
    taken: Any = workload.inputs.keys()
    takes_images = taken == {"pixel_values"} and not source.task.generates
    takes_text = "input_ids" in taken and all(array.ndim == 2 for array in workload.inputs.values())
    if takes_text and source.task.name == "feature-extraction":
        takes_text = "decoder_input_ids" not in taken
    if takes_text:
        found = list(_texts(source, config.drift_data or str(_BUILT_IN)))
        if not found:
            raise Unsupported(f"scenario.drift_data={config.drift_data} holds no text. Check the file.")
        return found, config.drift_data or "the built-in text"
    if takes_images and config.drift_data:
        return list(_images(source, config.drift_data)), config.drift_data
    if config.drift_data:
        source.session.note("scenario.drift_data", f"the inputs of {source.task.name} cannot be read from it")
    return list(_random(source, config, takes_images)), "random inputs"


def _main(outputs: Arrays, positions: Any) -> tuple[torch.Tensor, bool]:
    """The model's predictions, one a row, and whether a row holds the logits of several classes."""
    if "start_logits" in outputs:
        return torch.from_numpy(np.concatenate([outputs["start_logits"], outputs["end_logits"]])), True
    name = next((name for name in _MAIN_OUTPUTS if name in outputs), next(iter(outputs)))
    array = outputs[name]
    if name.endswith("logits") and array.ndim == 3 and len(positions):
        array = array[:, positions]
    return torch.from_numpy(array.reshape(-1, array.shape[-1])), name.endswith("logits") and array.shape[-1] > 1


def _lumped(logits: torch.Tensor, kept: torch.Tensor) -> torch.Tensor:
    """The log-probabilities of the kept classes, and last that of all others together."""
    each = logits.double().log_softmax(-1)
    return torch.cat([each.gather(-1, kept), each.scatter(-1, kept, -torch.inf).logsumexp(-1, keepdim=True)], -1)


def summary(predictions: torch.Tensor, has_classes: bool) -> Arrays:
    if not has_classes:
        return {"values": predictions.numpy()}
    kept = predictions.topk(min(KEPT_CLASSES, predictions.shape[-1])).indices
    logs = _lumped(predictions, kept).float()
    return {"top": predictions.argmax(-1).numpy(), "kept": kept.int().numpy(), "logs": logs.numpy()}


def compare(reference: Any, predictions: torch.Tensor) -> record.Row:
    """An adapter may put predictions of its own in front, so they are counted from the end."""
    if "values" in reference:
        values = reference["values"].astype(float)
        return {"error": ((predictions[-len(values) :].numpy() - values) ** 2).sum(), "size": (values**2).sum()}
    top, kept = torch.from_numpy(reference["top"]), torch.from_numpy(reference["kept"]).long()
    predictions = predictions[-len(top) :]
    # Both are rounded as the reference was stored, so that equal outputs give exactly 0.
    theirs, ours = (
        logs.double().log_softmax(-1)
        for logs in (torch.from_numpy(reference["logs"]), _lumped(predictions, kept).float())
    )
    terms = torch.where(theirs.exp() > 0, theirs.exp() * (theirs - ours), 0)
    return {
        "agreeing": (predictions.argmax(-1) == top).sum().item(),
        "kl": terms.sum(-1).clamp(min=0).sum().item(),
        "predictions": len(top),
    }


def make_reference(session: Session, folder: str, count: int) -> None:
    """Job: run the checkpoint in float32 on the CPU, with no option applied, on the inputs in `folder`."""
    session.report(Progress("running the float32 reference"))
    model = locate(session.experiment.model.subject)(session).module()
    for index in range(count):
        session.report(Progress("running the float32 reference", index, count))
        path = Path(folder, f"{index}.npz")
        with np.load(path) as saved, torch.no_grad():
            inputs = {name: torch.from_numpy(saved[name]) for name in saved if name != "positions"}
            outputs = {name: value.numpy() for name, value in model(**inputs).items() if torch.is_tensor(value)}
            predictions, has_classes = _main(outputs, saved["positions"])
        if not predictions.isfinite().all():
            raise Unsupported(
                "scenario.drift has no reference: the model gives NaN or infinity in float32 too. Check the checkpoint."
            )
        np.savez(path, **summary(predictions, has_classes))


class Drift:
    """Making one reads the text and makes sure of the reference. `measure` needs the loaded model."""

    def __init__(self, source: Source, workload: Workload, config: InferenceConfig) -> None:
        session = source.session
        if getattr(type(source)(session).config, "quantization_config", None):
            raise Unsupported(
                f"scenario.drift needs the float32 model, and {source.name} is quantized already. "
                "Use scenario=evaluation on it and on its original."
            )
        self._examples, origin = _choose(source, workload, config)
        flat = [probe for example in self._examples for probe in example]
        inputs = digest((name, a.shape, digest([a.tobytes()])) for probe in flat for name, a in probe.inputs.items())
        self._about = {"kind": "drift", "data": origin, "digest": inputs}
        loader = session.experiment.backend.model_kwargs
        key = {
            "model": [asdict(session.experiment.model), source.fingerprint(), source.task.auto_class],
            "loader": {name: value for name, value in loader.items() if name not in HUB_KEYS or name == "subfolder"},
            "inputs": [inputs, KEPT_CLASSES],
            "libraries": [environment.installed_version(name) for name in ("torch", "transformers")],
        }

        def build(folder: Path) -> None:
            for index, probe in enumerate(flat):
                np.savez(folder / f"{index}.npz", positions=np.array(probe.positions, int), **probe.inputs)
            session.aside(f"{__name__}.make_reference", folder=str(folder), count=len(flat))

        self._folder = cache.entry("drift", key, build)

    def _reference(self, index: int) -> Arrays:
        with np.load(self._folder / f"{index}.npz") as saved:
            return dict(saved)

    def measure(self, engine: Engine) -> dict[str, Any]:
        session, total = engine.session, len(self._examples)
        names = ["output_error"] if "values" in self._reference(0) else ["agreement", "kl"]
        if any(notice["code"] == "random_weights" for notice in session.warnings):
            return self._about | record.unavailable(names, total, "some of the model's weights are random")
        rows, index = [], 0
        for done, example in enumerate(self._examples):
            session.report(Progress("measuring the drift", done, total))
            sums: Counter[str] = Counter()
            is_finite = True
            for probe in example:
                predictions, _ = _main(engine.predict(probe.inputs), probe.positions)
                is_finite = is_finite and bool(predictions.isfinite().all())
                sums.update(compare(self._reference(index), predictions))
                index += 1
            if is_finite:
                rows.append({name: float(value) for name, value in sums.items()})
        return self._about | record.of(session, "drift", names, rows, total - len(rows))

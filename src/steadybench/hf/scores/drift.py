"""How far a point's outputs are from those of the plain float32 model, which is run once and cached."""

import random
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from itertools import cycle
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from steadybench.config.dataset import DatasetConfig
from steadybench.config.experiment import Experiment
from steadybench.config.scenario import InferenceConfig
from steadybench.config.schema import locate
from steadybench.core import cache
from steadybench.core.errors import Unsupported
from steadybench.hf.data import cells, splits
from steadybench.hf.data.batches import Feed
from steadybench.hf.data.examples import Examples, Tokens
from steadybench.hf.data.splits import digest
from steadybench.hf.models.hub import HUB_KEYS
from steadybench.hf.models.source import Source
from steadybench.hf.scores import record
from steadybench.hf.tasks.feeds import Texts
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
_MAIN_OUTPUTS = ("sentence_embedding", "logits", "last_hidden_state")
_MOST_ANSWERS, _ANSWER_TOKENS = 32, 32  # that the reference of an encoder-decoder writes
_SHAPE = ("model_type", "vocab_size", "hidden_size", "num_labels")  # what an original shares with its copy


class Probe(NamedTuple):
    inputs: Arrays  # a batch of one
    positions: Sequence[int] = ()  # if any, the only tokens whose predictions count
    is_answered: bool = False  # whether the decoder is led through the reference's own answer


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
    return _masked(source, tokens, inputs), was_cut


def _masked(source: Source, tokens: Tokens, inputs: Arrays) -> list[Probe]:
    ids = inputs["input_ids"]
    if source.task.name != "fill-mask" or tokens.tokenizer.mask_token_id is None:
        return [Probe(inputs)]
    # A token that the model can see is merely copied, so each is masked in its turn.
    ordinary = np.flatnonzero(~np.isin(ids[0], tokens.tokenizer.all_special_ids))
    probes = []
    for hidden in (ordinary[first::_MASK_EVERY] for first in range(min(_MASK_EVERY, len(ordinary)))):
        masked = ids.copy()
        masked[0, hidden] = tokens.tokenizer.mask_token_id
        probes.append(Probe(inputs | {"input_ids": masked}, hidden.tolist()))
    return probes or [Probe(inputs)]


def _rows(source: Source, feed: Feed) -> Iterator[list[Probe]]:
    """Rows of `scenario.inputs` from all over the file, and the same for every batch size and order."""
    is_answered = source.task.generates and source.task_config.is_encoder_decoder
    most = _MOST_ANSWERS if is_answered or feed.unit == "seconds" else _MOST_IMAGES
    used = 0
    for index in random.Random(0).sample(range(len(feed.rows)), min(most, len(feed.rows))):
        inputs = feed.collate([index])
        if is_answered:
            yield [Probe({name: array for name, array in inputs.items() if name != "decoder_input_ids"}, (), True)]
        elif isinstance(feed, Texts):
            # The logits of a long prompt would take gigabytes.
            kept = slice(-_LONGEST if source.task.generates else 0, None)
            inputs = {name: array[:, kept] for name, array in inputs.items()}
            yield _masked(source, feed.tokens, inputs)
        else:
            yield [Probe(inputs)]
        if (used := used + np.size(inputs.get("input_ids", ()))) >= _MOST_TOKENS:
            return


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


def _choose(
    source: Source, workload: Workload, config: InferenceConfig, feed: Feed | None
) -> tuple[list[list[Probe]], str]:
    """The probes of each example, and where they came from."""
    # A captioner that is no encoder-decoder needs a text to score, which no image brings.
    if feed and not config.drift_data and (source.task.name != "image-to-text" or source.config.is_encoder_decoder):
        return list(_rows(source, feed)), str(config.inputs)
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


def _embedding(outputs: Arrays) -> Any:
    """A model's own pooling, or else the mean over its tokens or pixels."""
    array = next((outputs[name] for name in ("sentence_embedding", "last_hidden_state") if name in outputs), None)
    if array is None:
        array = next(iter(outputs.values()))
    return array[0].astype(float).mean(axis={3: (0,), 4: (1, 2)}.get(array.ndim, ())).ravel()


def _cosine(ours: Any, theirs: Any) -> float:
    """Rounded to what float32 can tell, so that equal outputs give exactly 1."""
    size = np.linalg.norm(ours) * np.linalg.norm(theirs)
    return round(float(ours @ theirs / size), 9) if size else float(np.array_equal(ours, theirs))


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


def for_reference(session: Session, **keys: str | None) -> Session:
    """The session itself, or one whose model is `scenario.drift_reference`, with these keys of the backend."""
    experiment, config = session.experiment, session.experiment.scenario
    if not (isinstance(config, InferenceConfig) and config.drift and config.drift_reference):
        return session
    # What describes the measured model's own repository does not carry over to another.
    shared = ("token", "cache_dir", "local_files_only", "trust_remote_code")
    loader = {key: value for key, value in experiment.backend.model_kwargs.items() if key in shared}
    backend = {"model": config.drift_reference, "model_kwargs": loader, **keys}
    return replace(session, experiment=Experiment.from_dict({"backend": backend}))


def _as_run(source: Source) -> dict[str, str | None]:
    """What its original must share with it."""
    adapter = source.adapter.name if source.adapter else None
    return {"task": source.task.name, "library": source.library, "adapter": adapter}


def _original(source: Source) -> Source:
    """The model that the reference is made from, as it is stored."""
    session = for_reference(source.session, **_as_run(source))
    original: Source = locate(session.experiment.model.implementation)(session)
    if getattr(original.config, "quantization_config", None):
        raise Unsupported(
            f"scenario.drift needs the float32 model, and {original.name} is quantized already. "
            "Name its original with scenario.drift_reference."
        )
    for key in _SHAPE if session is not source.session else ():
        if (ours := getattr(source.config, key, None)) != (theirs := getattr(original.config, key, None)):
            raise Unsupported(
                f"scenario.drift_reference={original.name} is not the original of {source.name}: its {key} is "
                f"{theirs}, not {ours}. Name the model that was quantized."
            )
    return original


def _answer(model: Any, inputs: dict[str, torch.Tensor]) -> torch.Tensor:
    """The decoder's inputs along the model's own greedy answer."""
    whole = {"force_unique_generate_call": True} if model.config.model_type == "whisper" else {}
    ids: torch.Tensor = model.generate(**inputs, **whole, max_new_tokens=_ANSWER_TOKENS, do_sample=False, num_beams=1)
    return ids[:, :-1]


def make_reference(session: Session, folder: str, count: int, is_answered: bool, **keys: str | None) -> None:
    """Job: run the checkpoint in float32 on the CPU, with no option applied, on the inputs in `folder`."""
    session.report(Progress("running the float32 reference"))
    session = for_reference(session, **keys)
    model = locate(session.experiment.model.subject)(session).module()
    for index in range(count):
        session.report(Progress("running the float32 reference", index, count))
        path = Path(folder, f"{index}.npz")
        with np.load(path) as saved, torch.no_grad():
            inputs = {name: torch.from_numpy(saved[name]) for name in saved if name != "positions"}
            answer = {"decoder_input_ids": _answer(model, inputs)} if is_answered else {}
            outputs = {
                name: value.numpy() for name, value in model(**inputs, **answer).items() if torch.is_tensor(value)
            }
            predictions, has_classes = _main(outputs, saved["positions"])
        if not predictions.isfinite().all():
            raise Unsupported(
                "scenario.drift has no reference: the model gives NaN or infinity in float32 too. Check the checkpoint."
            )
        kept: Arrays = summary(predictions, has_classes) | {name: ids.numpy() for name, ids in answer.items()}
        if keys["task"] == "feature-extraction" and not has_classes:
            kept["embedding"] = _embedding(outputs)
        np.savez(path, **kept)


class Drift:
    """Making one reads the text and makes sure of the reference. `measure` needs the loaded model."""

    def __init__(self, source: Source, workload: Workload, config: InferenceConfig, feed: Feed | None = None) -> None:
        session, original = source.session, _original(source)
        self._examples, origin = _choose(source, workload, config, feed)
        flat = [probe for example in self._examples for probe in example]
        inputs = digest((name, a.shape, digest([a.tobytes()])) for probe in flat for name, a in probe.inputs.items())
        self._about = {"kind": "drift", "data": origin, "digest": inputs}
        if config.drift_reference:
            self._about["reference"] = config.drift_reference
        experiment, is_answered = original.session.experiment, flat[0].is_answered
        loader = experiment.backend.model_kwargs
        key = {
            "model": [asdict(experiment.model), original.fingerprint(), source.task.auto_class],
            "loader": {name: value for name, value in loader.items() if name not in HUB_KEYS or name == "subfolder"},
            "inputs": [inputs, KEPT_CLASSES, is_answered * _ANSWER_TOKENS],
            "libraries": [environment.installed_version(name) for name in ("torch", "transformers")],
        }

        def build(folder: Path) -> None:
            for index, probe in enumerate(flat):
                np.savez(folder / f"{index}.npz", positions=np.array(probe.positions, int), **probe.inputs)
            arguments = {"count": len(flat), "is_answered": is_answered, **_as_run(source)}
            session.aside(f"{__name__}.make_reference", folder=str(folder), **arguments)

        self._folder = cache.entry("drift", key, build)

    def _reference(self, index: int) -> Arrays:
        with np.load(self._folder / f"{index}.npz") as saved:
            return dict(saved)

    def measure(self, engine: Engine) -> dict[str, Any]:
        session, total = engine.session, len(self._examples)
        first = self._reference(0)
        names = ["cosine"] * ("embedding" in first) + (["output_error"] if "values" in first else ["agreement", "kl"])
        if any(notice["code"] == "random_weights" for notice in session.warnings):
            return self._about | record.unavailable(names, total, "some of the model's weights are random")
        rows, index = [], 0
        for done, example in enumerate(self._examples):
            session.report(Progress("measuring the drift", done, total))
            sums: Counter[str] = Counter()
            is_finite = True
            for probe in example:
                reference = self._reference(index)
                answer = {"decoder_input_ids": reference["decoder_input_ids"]} if probe.is_answered else {}
                outputs = engine.predict(probe.inputs | answer)
                predictions, _ = _main(outputs, probe.positions)
                is_finite = is_finite and bool(predictions.isfinite().all())
                sums.update(compare(reference, predictions))
                if "embedding" in reference:
                    sums.update({"cosine": _cosine(_embedding(outputs), reference["embedding"])})
                index += 1
            if is_finite:
                rows.append({name: float(value) for name, value in sums.items()})
        return self._about | record.of(session, "drift", names, rows, total - len(rows))

"""How far a point's outputs are from those of the plain float32 model, which is run once and cached."""

from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch

from steadybench.config.scenario import InferenceConfig
from steadybench.config.schema import locate
from steadybench.core import cache
from steadybench.core.errors import Unsupported
from steadybench.hf.data.fingerprint import digest
from steadybench.hf.models.hub import HUB_KEYS
from steadybench.hf.scores import probes, record
from steadybench.hf.scores.record import Array
from steadybench.measure.engine import Engine
from steadybench.measure.session import Progress, Session
from steadybench.system import environment

# Of a large vocabulary, the reference keeps its likeliest tokens, and all the others count as one.
KEPT_CLASSES = 1024
_MAIN_OUTPUTS = ("logits", "last_hidden_state")


def _main(outputs: dict[str, Array], positions: Any) -> tuple[torch.Tensor, bool]:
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


def summary(predictions: torch.Tensor, has_classes: bool) -> dict[str, Array]:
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


def _save(path: Path, arrays: dict[str, Any]) -> None:
    np.savez(path, **arrays)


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
        _save(path, summary(predictions, has_classes))


class Drift:
    """Making one reads the text and makes sure of the reference. `measure` needs the loaded model."""

    def __init__(self, timed: probes.Timed, config: InferenceConfig) -> None:
        session, source = timed.session, timed.source
        if getattr(type(source)(session).config, "quantization_config", None):
            raise Unsupported(
                f"scenario.drift needs the float32 model, and {source.name} is quantized already. "
                "Use scenario=evaluation on it and on its original."
            )
        self._examples, origin = probes.choose(timed, config)
        flat = [probe for example in self._examples for probe in example]
        inputs = digest((name, a.shape, digest([a.tobytes()])) for probe in flat for name, a in probe.inputs.items())
        self._about = {"kind": "drift", "data": origin, "digest": inputs}
        loader = session.experiment.backend.model_kwargs
        key = {
            "model": [asdict(session.experiment.model), source.fingerprint(), timed.task.auto_class],
            "loader": {name: value for name, value in loader.items() if name not in HUB_KEYS or name == "subfolder"},
            "inputs": [inputs, KEPT_CLASSES],
            "libraries": [environment.installed_version(name) for name in ("torch", "transformers")],
        }

        def build(folder: Path) -> None:
            for index, probe in enumerate(flat):
                positions = np.array(probe.positions or [], int)
                _save(folder / f"{index}.npz", probe.inputs | {"positions": positions})
            session.aside(f"{__name__}.make_reference", folder=str(folder), count=len(flat))

        self._folder = cache.entry("drift", key, build)

    def _reference(self, index: int) -> dict[str, Array]:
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
                predictions, _ = _main(engine.predict(probe.inputs), probe.positions or [])
                is_finite = is_finite and bool(predictions.isfinite().all())
                sums.update(compare(self._reference(index), predictions))
                index += 1
            if is_finite:
                rows.append({name: float(value) for name, value in sums.items()})
        return self._about | record.of(session, "drift", names, rows, total - len(rows))

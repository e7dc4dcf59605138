"""The file that a point runs: ready, exported or quantized. What has to be made is made aside, once."""

import json
import platform
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from steadybench.config.onnx_quantization import OnnxQuantization, OnnxStatic
from steadybench.core import cache
from steadybench.core.result import Notice
from steadybench.engines.onnxruntime.ready import ReadyFile
from steadybench.measure.session import Session
from steadybench.system import cpu, environment

if TYPE_CHECKING:
    from steadybench.engines.onnxruntime.engine import OnnxRuntimeEngine

MODEL, FACTS = "model.onnx", "facts.json"
_LIBRARIES = ("steadybench", "torch", "transformers", "onnx", "onnxruntime", "onnxruntime-gpu")
_MEDIA_SIZES = ("height", "width", "num_images", "audio_seconds", "nb_max_frames")
_EXACT_SUMS = {"avx_vnni", "avx512_vnni", "amx_int8"}


@dataclass
class Artifact:
    path: Path
    facts: dict[str, Any]  # what graph.describe found, and what the job that made the file adds
    key: Any  # changes whenever the file does


def write_facts(folder: str, facts: dict[str, Any], warnings: list[Notice]) -> None:
    Path(folder, FACTS).write_text(json.dumps(facts | {"warnings": warnings}, indent=1))


def _made(session: Session, job: str, key: dict[str, Any], **arguments: Any) -> Artifact:
    versions = environment.library_versions()
    key = key | {"arguments": arguments, "libraries": [versions.get(name) for name in _LIBRARIES]}
    job = f"{__package__}.{job}"
    folder = cache.entry("onnx", key, lambda staged: session.aside(job, folder=str(staged), **arguments))
    return Artifact(folder / MODEL, json.loads((folder / FACTS).read_text()), folder.name)


def _settings(session: Session, *prefixes: str) -> dict[str, Any]:
    return {key: value for key, value in session.experiment.settings().items() if key.startswith(prefixes)}


def _exported(engine: "OnnxRuntimeEngine") -> Artifact:
    """One export serves every batch size and length. The size of an image or a clip is fixed in it."""
    session, inputs = engine.session, engine.workload.inputs
    shapes = getattr(session.experiment.scenario, "input_shapes", None)
    sizes = {key: getattr(shapes, key) for key in shapes.changed(*_MEDIA_SIZES)} if shapes else {}
    if "pixel_values" in inputs and "input_ids" not in inputs:
        sizes["height"], sizes["width"] = inputs["pixel_values"].shape[-2:]
    kinds = getattr(engine.source.config, "type_vocab_size", 2 if "token_type_ids" in inputs else 0)
    arguments = {
        "sizes": sizes,
        "segments": "input_ids" in inputs and (kinds or 0) > 1,
        "kwargs": engine.workload.kwargs,
    }
    key = {
        "model": _settings(session, "model.", "backend.model_kwargs."),
        "task": engine.task.name,
        "files": engine.source.fingerprint(),
        "media": {name: array.shape[1:] for name, array in inputs.items() if array.dtype.kind == "f"},
        "opset": engine.config.opset,
    }
    # Only the export finds out whether a checkpoint lacks weights, and so whether the seed matters.
    found = _made(session, "export.export", key, **arguments)
    lacking = any(notice["code"] == "random_weights" for notice in found.facts["warnings"])
    if (lacking or engine.source.random_weights) and found.facts["seed"] != engine.config.seed:
        return _made(session, "export.export", key | {"seed": engine.config.seed}, **arguments)
    return found


def weight_bits(config: OnnxQuantization) -> int:
    """Without VNNI, x86 adds pairs of products in 16 bits. With 7-bit weights those sums cannot saturate."""
    if config.reduce_range is not None:
        return 7 if config.reduce_range else 8
    is_x86 = platform.machine().lower() in ("x86_64", "amd64")
    return 7 if is_x86 and _EXACT_SUMS.isdisjoint(cpu.describe()["features"]) else 8


def _quantized(engine: "OnnxRuntimeEngine", plain: Artifact, config: OnnxQuantization) -> Artifact:
    session = engine.session
    key = {"from": plain.key, "settings": _settings(session, "quantization.")}
    if isinstance(config, OnnxStatic):
        from steadybench.hf.data.splits import fingerprint

        dataset = config.examples(session.experiment)
        key["data"] = [asdict(dataset), fingerprint(dataset), engine.source.fingerprint()]
        key["reading"] = [engine.task.name, _settings(session, "backend.processor")]
    arguments = {"path": str(plain.path), "bits": weight_bits(config)}
    found = _made(session, "quantize.quantize", key, **arguments)
    inherited = {name: plain.facts.get(name) for name in ("parameters", "model_class", "export_error", "attention")}
    found.facts |= inherited | {"warnings": plain.facts.get("warnings", []) + found.facts["warnings"]}
    return found


def obtain(engine: "OnnxRuntimeEngine") -> Artifact:
    session, source = engine.session, engine.source
    if isinstance(source, ReadyFile):
        found = Artifact(source.path, source.facts, source.fingerprint())
    else:
        found = _exported(engine)
    if isinstance(session.experiment.quantization, OnnxQuantization):
        found = _quantized(engine, found, session.experiment.quantization)
    session.warnings += [notice for notice in found.facts.get("warnings", ()) if notice not in session.warnings]
    return found

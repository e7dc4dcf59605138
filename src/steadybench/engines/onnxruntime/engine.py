"""Runs a model in ONNX Runtime: a ready file or an export, which may be quantized first."""

import json
import platform
import shutil
import tempfile
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from steadybench.config.onnx import NO_GENERATE, OnnxRuntimeConfig
from steadybench.config.onnx_quantization import OnnxQuantization, OnnxStatic
from steadybench.core import cache
from steadybench.core.errors import Unsupported, missing_package
from steadybench.engines.onnxruntime.ready import GraphAlone, ReadyFile
from steadybench.engines.pytorch.base import TorchEngine
from steadybench.hf.data.splits import fingerprint
from steadybench.hf.subject import TransformersSubject
from steadybench.hf.tasks.inputs import Inputs
from steadybench.measure.engine import Operator, Workload
from steadybench.measure.meters import Absent, Meter
from steadybench.measure.session import Session
from steadybench.system import cpu, environment

# Before the import that needs one, so that the message can name the extra.
for _package in ("onnxruntime", "onnx"):
    if find_spec(_package) is None:
        raise missing_package("backend=onnxruntime", _package, "onnx")

from steadybench.engines.onnxruntime import sessions  # noqa: E402

_KERNEL = "_kernel_time"  # ends the name of a node's event in a trace
_OWN_ALLOCATOR = "ONNX Runtime allocates on the GPU by itself, and keeps no record of its peak"
_MODEL, _FACTS = "model.onnx", "facts.json"
_LIBRARIES = ("steadybench", "torch", "transformers", "onnx", "onnxruntime", "onnxruntime-gpu")
_MEDIA_SIZES = ("height", "width", "num_images", "audio_seconds", "nb_max_frames")
_EXACT_SUMS = {"avx_vnni", "avx512_vnni", "amx_int8"}


@dataclass
class Artifact:
    """The file that a point runs: ready, exported or quantized."""

    path: Path
    facts: dict[str, Any]  # what graph.describe found, and what the job that made the file adds
    key: Any  # changes whenever the file does


def _made(session: Session, job: str, key: dict[str, Any], **arguments: Any) -> Artifact:
    """What has to be made is made aside, once."""
    versions = environment.library_versions()
    key = key | {"arguments": arguments, "libraries": [versions.get(name) for name in _LIBRARIES]}

    def build(folder: Path) -> None:
        facts = session.aside(f"{__package__}.{job}", target=str(folder / _MODEL), **arguments)
        (folder / _FACTS).write_text(json.dumps(facts, indent=1))

    folder = cache.entry("onnx", key, build)
    return Artifact(folder / _MODEL, json.loads((folder / _FACTS).read_text()), folder.name)


def _settings(session: Session, *prefixes: str) -> dict[str, Any]:
    return {key: value for key, value in session.experiment.settings().items() if key.startswith(prefixes)}


def _weight_bits(config: OnnxQuantization) -> int:
    """Without VNNI, x86 adds pairs of products in 16 bits. With 7-bit weights those sums cannot saturate."""
    if config.reduce_range is not None:
        return 7 if config.reduce_range else 8
    is_x86 = platform.machine().lower() in ("x86_64", "amd64")
    return 7 if is_x86 and _EXACT_SUMS.isdisjoint(cpu.describe()["features"]) else 8


class OnnxRuntimeEngine(TorchEngine):
    config: OnnxRuntimeConfig
    runtime: Any  # ONNX Runtime's session
    _call: Callable[[], Any] | None = None

    def __init__(self, session: Session, subject: TransformersSubject, workload: Workload) -> None:
        super().__init__(session, subject, workload)
        self.source, self.task = subject.source, subject.task

    def prepare(self) -> None:
        if self.workload.method == "generate":
            raise Unsupported(NO_GENERATE)
        sessions.require_provider(self.device)
        if isinstance(self.source, GraphAlone) and not self.config.task:
            self.task = replace(self.task, name="unknown task")
        source, session = self.source, self.session
        if isinstance(source, ReadyFile):
            self.artifact = Artifact(source.path, source.facts, source.fingerprint())
        else:
            self.artifact = self._exported()
        if isinstance(session.experiment.quantization, OnnxQuantization):
            self.artifact = self._quantized(self.artifact, session.experiment.quantization)
        session.warnings += [item for item in self.artifact.facts.get("warnings", ()) if item not in session.warnings]
        self._ignored: set[str] = set()
        for inputs in [batch.inputs for batch in self.workload.batches] or [self.workload.inputs]:
            self._feed(inputs)  # refuses a shape that the graph does not take

    def _exported(self) -> Artifact:
        """One export serves every batch size and length. The size of an image or a clip is fixed in it."""
        session, inputs = self.session, self.workload.inputs
        shapes = getattr(session.experiment.scenario, "input_shapes", None)
        sizes = {key: getattr(shapes, key) for key in shapes.changed(*_MEDIA_SIZES)} if shapes else {}
        if "pixel_values" in inputs and "input_ids" not in inputs:
            sizes["height"], sizes["width"] = inputs["pixel_values"].shape[-2:]
        if "input_values" in inputs and (lengths := self.workload.about.get("lengths")):
            if lengths["min"] < lengths["max"]:
                raise Unsupported(
                    "An export takes clips of one length. Cut them with "
                    f"scenario.input_shapes.audio_seconds={lengths['min']}, or use backend=pytorch."
                )
            sizes["audio_seconds"] = lengths["max"]
        kinds = getattr(self.source.config, "type_vocab_size", 2 if "token_type_ids" in inputs else 0)
        arguments = {
            "sizes": sizes,
            "segments": "input_ids" in inputs and (kinds or 0) > 1,
            "kwargs": self.workload.kwargs,
        }
        key = {
            "model": _settings(
                session, "model.", "backend.model_kwargs.", "backend.merge_adapter", "backend.no_weights"
            ),
            "task": self.task.name,
            "files": self.source.fingerprint(),
            "media": {name: array.shape[1:] for name, array in inputs.items() if array.dtype.kind == "f"},
            "opset": self.config.opset,
        }
        # Only the export finds out whether a checkpoint lacks weights, and so whether the seed matters.
        found = _made(session, "export.export", key, **arguments)
        lacking = any(notice["code"] == "random_weights" for notice in found.facts["warnings"])
        if (lacking or self.source.random_weights) and found.facts["seed"] != self.config.seed:
            return _made(session, "export.export", key | {"seed": self.config.seed}, **arguments)
        return found

    def _quantized(self, plain: Artifact, config: OnnxQuantization) -> Artifact:
        session = self.session
        key = {"from": plain.key, "settings": _settings(session, "quantization.")}
        if isinstance(config, OnnxStatic):
            dataset = config.examples(session.experiment)
            examples = fingerprint(dataset) if dataset.path else [self.config.seed, self.workload.shapes]
            key["data"] = [asdict(dataset), examples, self.source.fingerprint()]
            key["reading"] = [self.task.name, _settings(session, "backend.processor")]
        arguments = {"path": str(plain.path), "bits": _weight_bits(config)}
        found = _made(session, "quantize.quantize", key, **arguments)
        kept = ("parameters", "model_class", "export_error", "attention", "adapter")
        inherited = {name: plain.facts.get(name) for name in kept}
        found.facts |= inherited | {"warnings": plain.facts.get("warnings", []) + found.facts["warnings"]}
        return found

    def _options(self, arena: bool = True) -> Any:
        return sessions.options(self.config.optimization_level, self.config.inter_op_num_threads, arena)

    def load(self) -> None:
        self.runtime = sessions.start(self.artifact.path, self._options(), self.device)

    def _feed(self, inputs: Inputs) -> Inputs:
        arrays = sessions.feed(self.artifact.facts["inputs"], inputs)
        for name, neutral in (("attention_mask", 1), ("token_type_ids", 0)) if self.config.onnx_file else ():
            if name in inputs.keys() - arrays.keys() - self._ignored and (inputs[name] != neutral).any():
                self._ignored.add(name)
                self.session.warn(
                    "input_ignored",
                    f"The file has no input {name}, so it may not compute what the model does. Export it with one.",
                )
        return arrays

    def forward(self) -> Callable[[], Any]:
        self._arrays = self._feed(self.workload.inputs)
        self._call = sessions.bound(self.runtime, self._arrays, self.device)
        # Through the attribute, so that the memory pass can replace the session under its caller.
        return lambda: self._call and self._call()

    def _outputs(self, arrays: Inputs) -> dict[str, np.ndarray]:
        names = [output.name for output in self.runtime.get_outputs() if not output.name.startswith("present")]
        outputs = zip(names, self.runtime.run(names, arrays), strict=True)
        return {name: array for name, array in outputs if isinstance(array, np.ndarray) and array.dtype.kind == "f"}

    def predict(self, inputs: Inputs) -> dict[str, np.ndarray]:
        return {name: array.astype(np.float32, copy=False) for name, array in self._outputs(self._feed(inputs)).items()}

    def weight_bytes(self) -> int:
        return int(self.artifact.facts["weight_bytes"])

    def trial_meters(self) -> list[Meter]:
        return [Absent("memory.device_peak", _OWN_ALLOCATOR)] if self.gpus() else super().trial_meters()

    def call_meters(self) -> list[Meter]:
        """ONNX Runtime's arena keeps what a call took, so the working memory is measured in a session without one."""
        if self.gpus():
            return [Absent("memory.working", _OWN_ALLOCATOR)]
        self.runtime = self._call = None
        self.runtime = sessions.start(self.artifact.path, self._options(arena=False))
        self.forward()()
        return super().call_meters()

    def readable(self, output: Any) -> Any:
        return output.copy_outputs_to_cpu() if self.gpus() else output

    def profile(self, call: Callable[[], Any], trace: Path) -> list[Operator]:
        with tempfile.TemporaryDirectory() as folder:
            options = self._options()
            options.enable_profiling, options.profile_file_prefix = True, f"{folder}/trace"
            profiled = sessions.start(self.artifact.path, options, self.device)
            call = sessions.bound(profiled, self._arrays, self.device)
            call()
            call()
            shutil.copyfile(profiled.end_profiling(), trace)
        events = json.loads(trace.read_text())
        last_call = max(event["ts"] for event in events if event["name"] == "model_run")
        operators: dict[str, Operator] = {}
        for event in events:
            if event["name"].endswith(_KERNEL) and event["ts"] >= last_call:
                name = event["args"]["op_name"]
                operator = operators.setdefault(name, {"name": name, "calls": 0, "seconds": 0.0})
                operator["calls"] += 1
                operator["seconds"] += event["dur"] / 1e6
        return list(operators.values())

    def effective(self) -> dict[str, Any]:
        facts, options = self.artifact.facts, self.runtime.get_session_options()
        provider = self.runtime.get_providers()[0]
        settings = self.runtime.get_provider_options()[provider]
        output = next(iter(self._outputs(self._arrays).values()), None)
        if output is not None and not np.isfinite(output).all():
            self.session.warn(
                "not_finite",
                "The model's output holds NaN or infinity, so it is not usable as it ran, and its speed may not be "
                "typical. Check the model in float32, with backend=pytorch.",
            )
        effective = {
            "backend": "onnxruntime",
            "task": self.task.name,
            "device": f"cuda:{settings['device_id']}" if provider == sessions.CUDA else "cpu",
            "provider": provider,
            "onnx_file": str(self.artifact.path),
            "optimization_level": int(options.graph_optimization_level),
            "threads": options.intra_op_num_threads,
            "inter_op_threads": options.inter_op_num_threads,
            "output_dtype": None if output is None else output.dtype.name,
            "tf32": settings.get("use_tf32") == "1",
            "adapter_modules": 0,
            "compiled_graphs": 0,
            "bettertransformer": False,
            "random_weights": self.source.random_weights,
        }
        effective |= {name: facts.get(name) for name in ("model_class", "opset", "export_error", "dtype", "attention")}
        effective |= {name: facts[name] for name in ("parameters", "quantized_modules", "quantized_nodes")}
        if self.source.adapter and facts.get("adapter"):
            effective |= facts["adapter"] | {"adapter": self.source.adapter.name}
        if facts["quantized_nodes"]:
            approach = "dynamic " if facts["dynamic"] else "static " if "calibration" in facts else ""
            effective["quantization"] = approach + facts["integers"]
            effective |= {name: facts[name] for name in ("weight_bits", "per_channel", "calibration") if name in facts}
        return effective | self.about_gpu()

"""Runs a model in ONNX Runtime."""

import json
import shutil
import tempfile
from collections.abc import Callable
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from steadybench.config.onnx import NO_GENERATE, OnnxRuntimeConfig
from steadybench.core.errors import Unsupported, missing_package
from steadybench.engines.onnxruntime import artifacts
from steadybench.engines.onnxruntime.ready import GraphAlone
from steadybench.engines.pytorch.base import TorchEngine
from steadybench.hf.subject import TransformersSubject
from steadybench.hf.tasks.inputs import Inputs
from steadybench.measure.engine import Operator, Workload
from steadybench.measure.meters import Absent, Meter
from steadybench.measure.session import Session

# Before the import that needs one, so that the message can name the extra.
for _package in ("onnxruntime", "onnx"):
    if find_spec(_package) is None:
        raise missing_package("backend=onnxruntime", _package, "onnx")

from steadybench.engines.onnxruntime import sessions  # noqa: E402

_KERNEL = "_kernel_time"  # ends the name of a node's event in a trace
_OWN_ALLOCATOR = "ONNX Runtime allocates on the GPU by itself, and keeps no record of its peak"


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
        self.artifact = artifacts.obtain(self)
        self._ignored: set[str] = set()
        self._arrays = self._feed(self.workload.inputs)

    def _options(self) -> Any:
        return sessions.options(self.config.optimization_level, self.config.inter_op_num_threads)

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
        options = self._options()
        options.enable_cpu_mem_arena = options.enable_mem_pattern = False
        self.runtime = self._call = None
        self.runtime = sessions.start(self.artifact.path, options)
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
        facts, options, provider = (
            self.artifact.facts,
            self.runtime.get_session_options(),
            self.runtime.get_providers()[0],
        )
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
            "optimization_level": next(n for n, v in sessions.LEVELS.items() if v == options.graph_optimization_level),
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
        if facts["quantized_nodes"]:
            approach = "dynamic " if facts["dynamic"] else "static " if "calibration" in facts else ""
            effective["quantization"] = approach + facts["integers"]
            effective |= {name: facts[name] for name in ("weight_bits", "per_channel", "calibration") if name in facts}
        return effective | self.about_gpu()

"""Runs an IR in OpenVINO."""

from collections.abc import Callable
from functools import cached_property, partial
from importlib.util import find_spec
from typing import Any

import numpy as np

from steadybench.config.converting import refuse_changes
from steadybench.config.openvino import PRECISIONS, OpenVinoConfig
from steadybench.config.schema import locate
from steadybench.core.errors import Unsupported, is_out_of_memory, missing_package, suggest
from steadybench.engines.common.artifacts import Artifact, Format, traced_shapes
from steadybench.engines.common.decoding import FileEngine
from steadybench.engines.common.feeding import feed
from steadybench.engines.common.ready import GENERATION, Declared, ReadyFile
from steadybench.engines.openvino import graph
from steadybench.hf.tasks.inputs import Array, Inputs
from steadybench.measure.meters import Absent, Meter
from steadybench.measure.session import Session

IR = Format("openvino", OpenVinoConfig.usual_file, str(__package__), ("openvino", "nncf"))
_DTYPES = {short: name for name, short in PRECISIONS.items()}


class OpenVinoEngine(FileEngine):
    config: OpenVinoConfig

    @classmethod
    def claim(cls, session: Session) -> None:
        super().claim(session)
        config = session.experiment.backend
        assert isinstance(config, OpenVinoConfig)
        if config.ov_device == "CPU":
            return
        present = graph.core().available_devices
        if not any(config.ov_device in (name, name.partition(".")[0]) for name in present):
            raise Unsupported(f"backend.ov_device={config.ov_device} is absent. {suggest(config.ov_device, present)}")
        session.device = config.ov_device.lower()

    @classmethod
    def open(cls, session: Session, file: ReadyFile) -> tuple[Artifact, Declared]:
        file.needs(file.path.with_suffix(".bin").name)
        facts = graph.describe(graph.read(file.path))
        declared = Declared.of_graph(session, file, facts["inputs"], facts["has_cache"])
        return Artifact(file.path, facts, file.fingerprint()), declared

    def _converted(self) -> Artifact:
        source, files = self.source, self.source.checkpoint
        # Only a worker can see that a repository on the hub holds an IR.
        is_on_hub = files and not (files.is_local or source.random_weights)
        if is_on_hub and (files.at_hand if files.trouble else files.file)(IR.filename):
            refuse_changes(self.session.experiment, f"{files.name}/{IR.filename}", "backend.model")
            return self.open(self.session, ReadyFile(self.session, files.name, IR.filename))[0]
        dtype = self.config.chosen_dtype or locate("steadybench.engines.common.checkpoint.stored_dtype")(source)
        dtype = dtype.removeprefix("b")  # an IR holds 16-bit weights as float16
        if source.task.name == GENERATION:
            return IR.converted(source, "convert.decoder", {}, dtype, dtype=dtype)
        key, arguments = traced_shapes(source, self.workload)
        return IR.converted(source, "convert.plain", key, dtype, dtype=dtype, **arguments)

    def _quantized(self, plain: Artifact) -> Artifact:
        if not find_spec("nncf"):
            raise missing_package(f"quantization={self.session.experiment.quantization.name}", "nncf", "openvino")
        return IR.quantized(self.session, "compress.compress", plain, {})

    def prepare(self) -> None:
        super().prepare()
        config, has_cache = self.config, self.artifact.facts["has_cache"]
        if self.generates and not has_cache:
            raise Unsupported(
                f"{self.artifact.path} keeps no cache as its state, so it cannot generate. Set scenario.method=forward."
            )
        if config.reshape and self.workload.batches:
            raise Unsupported("The rows of scenario.inputs differ in shape. Remove backend.reshape.")
        if config.reshape and has_cache:
            self.session.note("backend.reshape", "a decoder's cache changes its shape")
        if config.kv_cache_type and not has_cache:
            self.session.note("backend.kv_cache_type", "the model has no cache")
        graph.core().get_property(config.ov_device, "FULL_DEVICE_NAME")  # loading its plug-in is no part of the load
        for inputs in [batch.inputs for batch in self.workload.batches] or [self.workload.inputs]:
            self._feed(inputs)  # refuses a shape that the graph does not take

    def _feed(self, inputs: Inputs) -> Inputs:
        return feed(self.artifact.facts["inputs"], inputs)

    def _compiled(self, model: Any) -> Any:
        config = self.config
        properties = {
            "INFERENCE_NUM_THREADS": self.threads if config.ov_device == "CPU" else None,
            "INFERENCE_PRECISION_HINT": PRECISIONS.get(config.chosen_dtype or ""),
            "KV_CACHE_PRECISION": config.kv_cache_type,
        }
        given = {name: value for name, value in (properties | config.ov_config).items() if value is not None}
        try:
            return graph.core().compile_model(model, config.ov_device, given)
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise
            step = "Check backend.ov_config" if config.ov_config else "Try another backend.torch_dtype or backend"
            raise Unsupported(f"OpenVINO cannot compile the model: {graph.words(error)}. {step}.") from error

    def load(self) -> None:
        model = graph.read(self.artifact.path)
        if self.generates:
            graph.keep_last_logits(model)
        elif self.config.reshape and not self.artifact.facts["has_cache"]:
            model.reshape({name: list(array.shape) for name, array in self._feed(self.workload.inputs).items()})
        self.compiled = self._compiled(model)
        self._request = self.compiled.create_infer_request()
        self.decoder = graph.StatefulDecoder(self._request)

    def _infer(self, request: Any, arrays: Inputs) -> Any:
        request.reset_state()
        return request.infer(arrays, share_inputs=True, share_outputs=True)

    def forward(self) -> Callable[[], Any]:
        return partial(self._infer, self._request, self._feed(self.workload.inputs))

    def readable(self, output: Any) -> Any:
        return super().readable(output) if self.generates else list(output.values())

    @cached_property
    def _scorer(self) -> Any:
        """It takes any shape, and gives the logits of every token."""
        if self.generates or self.config.reshape:
            return self._compiled(graph.read(self.artifact.path)).create_infer_request()
        return self._request

    def predict(self, inputs: Inputs) -> dict[str, Array]:
        arrays = self._feed(inputs)
        if self.generates and arrays["input_ids"].shape[1] > 1:
            return {"logits": graph.logits_through_cache(self._scorer, arrays)}
        outputs = self._infer(self._scorer, arrays).items()
        named = {next(iter(sorted(port.names)), "output"): array for port, array in outputs}
        return {name: array.astype(np.float32) for name, array in named.items() if array.dtype.kind == "f"}

    def weight_bytes(self) -> int:
        return int(self.artifact.facts["weight_bytes"])

    def call_meters(self) -> list[Meter]:
        return [Absent("memory.working", "OpenVINO keeps a call's memory for the next; memory.peak includes it")]

    def effective(self) -> dict[str, Any]:
        facts, known = self.artifact.facts, self.compiled.get_property("SUPPORTED_PROPERTIES")

        def chosen(name: str) -> Any:
            return graph.plain(self.compiled.get_property(name)) if name in known else None

        (device,), precision = chosen("EXECUTION_DEVICES"), chosen("INFERENCE_PRECISION_HINT")
        if self.config.chosen_dtype not in (None, dtype := _DTYPES.get(precision, precision)):
            self.session.warn(
                "dtype_differs",
                f"This device cannot compute in {self.config.chosen_dtype}, so OpenVINO computed in {dtype}. "
                "Remove backend.torch_dtype.",
            )
        found = self.about_file() | {name: facts[name] for name in ("parameters", "tensor_types")}
        found |= {
            "device": device.lower(),
            "device_name": graph.core().get_property(device, "FULL_DEVICE_NAME").strip(),
            "file": str(self.artifact.path),
            "build": graph.version(),
            "dtype": dtype,
            "threads": chosen("INFERENCE_NUM_THREADS"),
            "static_shapes": not self.compiled.input(0).partial_shape.is_dynamic,
        }
        found["properties"] = {name: str(chosen(name)) for name in self.config.ov_config}
        if facts["has_cache"]:
            found["kv_cache_type"] = chosen("KV_CACHE_PRECISION")
        if bits := graph.integers(facts):
            found |= {"quantization": bits, "group_sizes": facts["group_sizes"]}
        return found

"""The ONNX Runtime backend's keys."""

import os
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

from steadybench.config.backend import BackendConfig
from steadybench.config.model import PretrainedConfig
from steadybench.config.onnx_quantization import OnnxQuantization, OnnxStatic
from steadybench.config.scenario import InferenceConfig
from steadybench.config.schema import Notices, option
from steadybench.config.values import between, rule
from steadybench.core.errors import Unsupported

if TYPE_CHECKING:
    from steadybench.config.experiment import Experiment

OLDEST_OPSET, QUANTIZED_OPSET, NEWEST_OPSET = 9, 11, 15
NO_GENERATE = (
    "backend=onnxruntime runs single forward calls and cannot generate. Set scenario.method=forward, or use "
    "backend=pytorch."
)
CPU_ONLY = (
    "ONNX Runtime's int8 operators run on the CPU alone, and on a GPU they would fall back to it. "
    "Set backend.device=cpu, or quantization=none."
)
_opset = between(OLDEST_OPSET, NEWEST_OPSET)
_level = rule(lambda level: level in (0, 1, 2, 99), "Valid choices: 0, 1, 2, 99.")


def _model_and_file(name: str) -> tuple[str, str]:
    """The model that a file belongs to, and the file. A file with no config near it is its own model."""
    if not os.path.isfile(name):
        parts = name.split("/")
        if len(parts) < 3 or name.startswith((".", "/")) or os.path.isdir(parts[0]):
            raise Unsupported(f"The file {name} was not found. Check the path; on the hub it is OWNER/MODEL/FILE.onnx.")
        return "/".join(parts[:2]), "/".join(parts[2:])
    folder = Path(name).absolute().parent
    for place in (folder, folder.parent) if folder.name == "onnx" else (folder,):
        if (place / "config.json").is_file():
            return str(place), str(Path(name).absolute().relative_to(place))
    return name, name


@dataclass(kw_only=True)
class OnnxRuntimeConfig(BackendConfig):
    """Exports a transformers model to ONNX in float32, or takes a ready file, and runs it in ONNX Runtime."""

    implementation: ClassVar[str] = "steadybench.engines.onnxruntime.engine.OnnxRuntimeEngine"
    quantizations: ClassVar[tuple[str, ...]] = ("onnx_dynamic", "onnx_static")
    reads_onnx: ClassVar[bool] = True
    takes_adapters: ClassVar[bool] = True

    _target_: str = "steadybench.config.onnx.OnnxRuntimeConfig"
    name: str = "onnxruntime"

    no_weights: bool = option(False, "Export the model with random weights. No weights are downloaded or read.")
    opset: int = option(11, f"The operator set to export with, from {OLDEST_OPSET} to {NEWEST_OPSET}.", _opset)
    optimization_level: int = option(
        0, "Graph optimisations: 0 (none), 1 (folding), 2 (fusions too) or 99 (memory layout too).", _level
    )
    onnx_file: str | None = option(
        None,
        "A ready `.onnx` file to run in place of an export: a path, or a file of the model such as `onnx/model.onnx`. "
        "`backend.model` may also name the file itself.",
        os.path.expanduser,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        self.random_weights = self.no_weights

    @property
    def distribution(self) -> str:  # type: ignore[override]
        gpu_build = any(True for _ in metadata.distributions(name="onnxruntime-gpu"))
        return "onnxruntime-gpu" if gpu_build else "onnxruntime"

    def resolve(self) -> Notices:
        for key in self.model_kwargs.keys() & {"dtype", "torch_dtype", "attn_implementation", "_attn_implementation"}:
            raise Unsupported(
                f"backend.model_kwargs.{key} is refused: the export is in float32, with eager attention. Remove it, "
                "or give a file of your own as backend.onnx_file."
            )
        if self.device == "mps":
            raise Unsupported("backend=onnxruntime does not run on backend.device=mps. Use backend.device=cpu.")
        yield from super().resolve()

    def resolve_with(self, experiment: "Experiment") -> Notices:
        yield from super().resolve_with(experiment)
        calls = experiment.scenario if isinstance(experiment.scenario, InferenceConfig) else InferenceConfig()
        self._adopt_file(experiment, reads_data=calls.drift or experiment.scenario.name == "evaluation")
        if calls.method == "generate":
            raise Unsupported(NO_GENERATE)
        if self.onnx_file:
            yield from self.unused("opset", because="a ready file has an opset of its own")
        if isinstance(experiment.quantization, OnnxQuantization):
            if (self.device or "").startswith("cuda"):
                raise Unsupported(CPU_ONLY)
            if self.opset < QUANTIZED_OPSET and not self.onnx_file:
                raise Unsupported(
                    f"backend.opset={self.opset} has no int8 operators. Use backend.opset={QUANTIZED_OPSET} or later."
                )
        kwargs = calls.forward_kwargs
        if kwargs and self.onnx_file:
            raise Unsupported("scenario.forward_kwargs cannot change a ready .onnx file. Remove them.")
        if kwargs.get("use_cache") or kwargs.get("return_dict") is False:
            key = "use_cache" if kwargs.get("use_cache") else "return_dict"
            raise Unsupported(
                f"scenario.forward_kwargs.{key} is refused: an export has named outputs and no cache. Remove it."
            )

    def _adopt_file(self, experiment: "Experiment", reads_data: bool) -> None:
        model = experiment.model
        if self.model_is_onnx:
            assert self.model and isinstance(model, PretrainedConfig)
            if self.onnx_file not in (None, self.model):
                raise Unsupported(f"The model {self.model} and backend.onnx_file both name a file. Keep one.")
            self.model, self.onnx_file = _model_and_file(self.model)
            model.name_or_path = self.model
        if not self.onnx_file:
            return
        if not isinstance(model, PretrainedConfig) or model.overrides:
            is_checkpoint = isinstance(model, PretrainedConfig)
            key, step = ("model.overrides", "it") if is_checkpoint else (f"model={model.name}", "backend.onnx_file")
            raise Unsupported(f"{key} cannot change the ready file {self.onnx_file}. Remove {step}.")
        for key in self.changed("adapter", "merge_adapter", "no_weights"):
            raise Unsupported(f"backend.{key} cannot change the ready file {self.onnx_file}. Remove it.")
        alone = self.model == self.onnx_file  # with no config near it, the file alone says what its inputs are
        if alone and (reads_data or isinstance(experiment.quantization, OnnxStatic)):
            raise Unsupported(
                f"Real examples need the model's config and tokenizer, and there is no config.json beside "
                f"{self.onnx_file}. Name the checkpoint as backend.model, and the file as backend.onnx_file."
            )
        model.implementation = f"steadybench.engines.onnxruntime.ready.{'GraphAlone' if alone else 'WithGraph'}"

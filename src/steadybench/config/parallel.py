"""The PyTorch backend's keys for a model that is split over several processes."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, cast

from steadybench.config.backend import BackendConfig
from steadybench.config.quantization import NoQuantization
from steadybench.config.schema import Notices, not_applicable, option
from steadybench.config.values import dtype, one_of
from steadybench.core.errors import Unsupported

if TYPE_CHECKING:
    from steadybench.config.experiment import Experiment
    from steadybench.config.pytorch import PyTorchConfig

# Splitting replaces or wraps the layers that these keys place, replace or wrap themselves.
_CANNOT_BE_SPLIT = ("device_map", "to_bettertransformer", "peft_type", "quantization_config", "quantization_scheme")


def _engine_arguments(arguments: dict[str, Any]) -> dict[str, Any]:
    if arguments.get("dtype") is None:
        return arguments
    return arguments | {"dtype": dtype("float32", "float16", "bfloat16", "int8")(str(arguments["dtype"]))}


@dataclass(kw_only=True)
class ParallelOptions(BackendConfig):
    tp_plan: str | None = option(
        None,
        "`auto` splits the layers over the ranks, by the model's own plan. Needs `launcher=torchrun`.",
        one_of("auto"),
    )
    deepspeed_inference: bool = option(
        False, "Run in DeepSpeed's inference engine. Under `launcher=torchrun` it splits the model over the ranks."
    )
    deepspeed_inference_config: dict[str, Any] = option(
        dict,
        "The arguments of `deepspeed.init_inference`. `dtype` defaults to the model's, and `tensor_parallel.tp_size` "
        "to the number of ranks.",
        _engine_arguments,
    )

    @property
    def splits_model(self) -> bool:
        return bool(self.tp_plan or self.deepspeed_inference)

    def resolve_with(self, experiment: "Experiment") -> Notices:
        if self.deepspeed_inference_config and not self.deepspeed_inference:
            yield not_applicable("backend.deepspeed_inference_config", "backend.deepspeed_inference is false")
        if not self.splits_model:
            return
        if self.tp_plan and self.deepspeed_inference:
            raise Unsupported("backend.tp_plan and backend.deepspeed_inference would both split the model. Keep one.")
        key = "backend.tp_plan" if self.tp_plan else "backend.deepspeed_inference"
        clashes = [f"backend.{name}" for name in self.changed(*_CANNOT_BE_SPLIT)]
        if not isinstance(experiment.quantization, NoQuantization):
            clashes.append(f"quantization={experiment.quantization.name}")
        if clashes:
            raise Unsupported(f"{key} cannot be combined with {clashes[0]}. Remove one of them.")
        if self.device == "mps":
            raise Unsupported(f"{key} does not run on backend.device=mps. Use backend.device=cpu.")
        if self.tp_plan and experiment.launcher.world_size < 2:
            raise Unsupported(
                "backend.tp_plan needs several ranks, and with one it would split nothing. "
                "Use launcher=torchrun with launcher.nproc_per_node=2 or more."
            )
        ours, theirs = cast("PyTorchConfig", self).torch_dtype, self.deepspeed_inference_config.get("dtype")
        if self.deepspeed_inference and theirs and ours not in (None, "auto", theirs):
            raise Unsupported(
                f"backend.torch_dtype={ours} and backend.deepspeed_inference_config.dtype={theirs} disagree. Keep one."
            )

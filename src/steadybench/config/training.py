"""Timing the steps of training."""

import re
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any, ClassVar

from steadybench.config.scenario import InferenceConfig, TimedConfig
from steadybench.config.schema import Notices, count, option
from steadybench.config.torchrun import TorchrunConfig
from steadybench.config.values import one_of, positive
from steadybench.core.errors import Unsupported, suggest

if TYPE_CHECKING:
    from steadybench.config.experiment import Experiment

# Each one's class, and the arguments that its name stands for.
OPTIMIZERS: dict[str, tuple[str, dict[str, Any]]] = {
    "adamw": ("torch.optim.AdamW", {}),
    "adamw_fused": ("torch.optim.AdamW", {"fused": True}),
    "adamw_8bit": ("bitsandbytes.optim.AdamW8bit", {}),
    "paged_adamw_8bit": ("bitsandbytes.optim.PagedAdamW8bit", {}),
    "lion_8bit": ("bitsandbytes.optim.Lion8bit", {}),
    "adafactor": ("torch.optim.Adafactor", {}),
    "sgd": ("torch.optim.SGD", {}),
}
STRATEGIES = ("ddp", "fsdp", "zero1", "zero2", "zero3")
# The keys that choose how one and the same step is taken.
WAYS = ("optimizer", "learning_rate", "max_grad_norm", "gradient_checkpointing", "strategy")
_FOR_INFERENCE = ("tp_plan", "deepspeed_inference", "to_bettertransformer")
_MOST_ROWS = 100


def _optimizer(name: str) -> str:
    if re.fullmatch(r"(\w+\.)+\w+", name):
        return name
    if name.lower() not in OPTIMIZERS:
        raise ValueError(f"{suggest(name, OPTIMIZERS)} Or give the path of a class, such as torch.optim.RMSprop.")
    return name.lower()


@dataclass(kw_only=True)
class TrainingConfig(TimedConfig):
    """Times optimizer steps, and measures their memory; see [training](training.md). A call is one step."""

    implementation: ClassVar[str] = "steadybench.scenarios.training.Training"
    shares_work: ClassVar[bool] = True

    _target_: str = "steadybench.config.training.TrainingConfig"
    name: str = "training"

    optimizer: str = option(
        "adamw", f"{', '.join(f'`{name}`' for name in OPTIMIZERS)}, or the dotted path of a class.", _optimizer
    )
    learning_rate: float = option(5e-5, "The same in every step.", positive)
    optimizer_kwargs: dict[str, Any] = option(dict, "Passed to the optimizer: `weight_decay`, `betas`, `momentum`, …")
    gradient_accumulation_steps: int = count(1, "The batches that each rank goes through in one step.")
    gradient_checkpointing: bool = option(False, "Keep only each block's inputs, and compute the rest again.")
    max_grad_norm: float | None = option(None, "Clip the gradients to this norm. Unset, they are not.", positive)
    strategy: str | None = option(
        None,
        "How the ranks of `launcher=torchrun` share the work: `ddp`, `fsdp`, or DeepSpeed's `zero1`, `zero2`, `zero3`.",
        one_of(*STRATEGIES),
        implied="ddp",
    )
    strategy_kwargs: dict[str, Any] = option(
        dict, "Passed to `DistributedDataParallel` or `fully_shard`, or put in DeepSpeed's `zero_optimization`."
    )

    @property
    def shards(self) -> bool:
        return self.strategy not in (None, "ddp")

    @property
    def optimizer_class(self) -> str:
        return OPTIMIZERS.get(self.optimizer, (self.optimizer,))[0]

    @property
    def optimizer_arguments(self) -> dict[str, Any]:
        given = {key: tuple(value) if key == "betas" else value for key, value in self.optimizer_kwargs.items()}
        return {"lr": self.learning_rate} | OPTIMIZERS.get(self.optimizer, ("", {}))[1] | given

    def as_forward(self) -> InferenceConfig:
        """A step's batches are those of these forward calls, with labels."""
        shared = {item.name: getattr(self, item.name) for item in fields(TimedConfig) if item.name in self.changed()}
        return InferenceConfig.of_keys({"input_rows": _MOST_ROWS} | shared | {"name": "inference", "method": "forward"})

    def resolve(self) -> Notices:
        if "lr" in self.optimizer_kwargs:
            raise Unsupported("scenario.optimizer_kwargs.lr has a key of its own. Use scenario.learning_rate instead.")
        needs_whole = self.optimizer_class.startswith("bitsandbytes.") or self.optimizer == "adafactor"
        if self.shards and needs_whole:
            raise Unsupported(
                f"scenario.optimizer={self.optimizer} needs whole weights, and scenario.strategy={self.strategy} gives "
                "it parts. Use scenario.optimizer=adamw, or scenario.strategy=ddp."
            )
        yield from super().resolve()

    def resolve_with(self, experiment: "Experiment") -> Notices:
        backend, has_ranks = experiment.backend, isinstance(experiment.launcher, TorchrunConfig)
        if not backend.trains:
            raise Unsupported(f"backend={backend.name} cannot train. Use backend=pytorch, or scenario=inference.")
        for key in (key for key in backend.changed() if key in _FOR_INFERENCE):
            raise Unsupported(
                f"backend.{key} is for inference, and has no backward pass here. Remove it. Under launcher=torchrun, "
                "scenario.strategy shares out training."
            )
        for key in () if has_ranks else self.changed("strategy", "strategy_kwargs"):
            raise Unsupported(f"scenario.{key} is for several ranks. Add launcher=torchrun, or remove scenario.{key}.")
        if len(backend.device_ids or ()) > 1 and not has_ranks and backend.placement is None:
            yield {
                "code": "one_gpu",
                "message": f"backend.device_ids names {len(backend.device_ids)} GPUs, and one process trains on one. "
                f"To use them all, add launcher=torchrun launcher.nproc_per_node={len(backend.device_ids)}.",
            }

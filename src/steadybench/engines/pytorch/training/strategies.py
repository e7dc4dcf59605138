"""Who runs the backward pass and the update: one process alone, or ranks through DDP or FSDP."""

import importlib
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel

from steadybench.config.training import TrainingConfig
from steadybench.core.errors import Unsupported
from steadybench.engines.pytorch.compile import repeated_blocks
from steadybench.engines.pytorch.module import Step, arguments_of, refuse_unknown
from steadybench.engines.pytorch.training.optimizers import Factory

KEY = "scenario.strategy_kwargs"


def trainable(model: torch.nn.Module) -> list[torch.nn.Parameter]:
    return [weight for weight in model.parameters() if weight.requires_grad]


def autocast_dtype(config: Any, device: str) -> torch.dtype | None:
    if not config.autocast_enabled:
        return None
    return getattr(torch, config.autocast_dtype) if config.autocast_dtype else torch.get_autocast_dtype(device)


class Alone:
    """The plain loop. Making one imports and refuses, before the model is loaded."""

    optimizer: Any

    def __init__(self, step: Step, scenario: TrainingConfig) -> None:
        self.engine, self.scenario = step.engine, scenario
        self.autocast = autocast_dtype(step.config, self.engine.device.type)
        self.scales_loss = self.autocast == torch.float16

    def _shared(self, model: Any) -> Any:
        return model

    def adopt(self, model: Any, make_optimizer: Factory) -> Any:
        """Gives what is to be called."""
        if self.scales_loss and any(weight.dtype != torch.float32 for weight in trainable(model)):
            raise Unsupported(
                "Mixed precision in float16 scales the loss, which needs the trained weights in float32. "
                "Set backend.torch_dtype=float32, or backend.autocast_dtype=bfloat16."
            )
        self.model = self._shared(model)
        self.weights = trainable(self.model)
        self.optimizer = make_optimizer(self.weights)
        self._scaler = torch.amp.GradScaler(self.engine.device.type, enabled=self.scales_loss)
        self._scale = self._scaler.get_scale()
        return self.model

    def accumulating(self) -> AbstractContextManager[Any]:
        """Held around both passes of each batch of a step but its last."""
        return nullcontext()

    def backward(self, loss: torch.Tensor, is_last: bool) -> None:
        batches = self.scenario.gradient_accumulation_steps
        self._scaler.scale(loss / batches if batches > 1 else loss).backward()

    def update(self) -> None:
        if self.scenario.max_grad_norm:
            self._scaler.unscale_(self.optimizer)
            torch.nn.utils.clip_grad_norm_(self.weights, self.scenario.max_grad_norm)
        self._scaler.step(self.optimizer)
        self._scaler.update()
        self.optimizer.zero_grad()

    def has_updated(self) -> bool:
        """Of the last step. It waits for the device, so it is asked outside the clock."""
        before, self._scale = self._scale, self._scaler.get_scale()
        return bool(self._scale >= before)

    def gradients(self) -> Iterable[Any]:
        """As they are held after a backward pass."""
        return [weight.grad for weight in self.weights]

    def state(self) -> Iterable[Any]:
        """All that only the optimizer needs."""
        return [value for state in self.optimizer.state.values() for value in state.values()]

    def name(self) -> str | None:
        return None


class Ddp(Alone):
    def __init__(self, step: Step, scenario: TrainingConfig) -> None:
        super().__init__(step, scenario)
        refuse_unknown(KEY, scenario.strategy_kwargs, arguments_of(DistributedDataParallel)[1:], "ddp")

    def _shared(self, model: Any) -> Any:
        return DistributedDataParallel(model, **self.scenario.strategy_kwargs)

    def accumulating(self) -> AbstractContextManager[Any]:
        held: AbstractContextManager[Any] = self.model.no_sync()
        return held

    def name(self) -> str:
        return "ddp"


class Fsdp(Alone):
    """Each repeated block is one unit. Gradients are reduced after every batch, or each rank would hold them whole."""

    def __init__(self, step: Step, scenario: TrainingConfig) -> None:
        super().__init__(step, scenario)
        self._library = importlib.import_module("torch.distributed.fsdp")
        refuse_unknown(KEY, scenario.strategy_kwargs, ["reshard_after_forward"], "fsdp")

    def _shared(self, model: Any) -> Any:
        session = self.engine.session
        mesh = init_device_mesh(self.engine.device.type, (session.ranks.world_size,))
        if not (blocks := repeated_blocks(model)):
            session.warn(
                "one_unit",
                f"{type(self.engine.base).__name__} has no repeated block, so FSDP gathers all its weights at once and "
                "saves less. Put like layers in a ModuleList.",
            )
        try:
            for unit in (*blocks, model):
                self._library.fully_shard(unit, mesh=mesh, **self.scenario.strategy_kwargs)
        except (ValueError, NotImplementedError) as error:
            raise Unsupported(f"FSDP cannot shard this model: {error} Use scenario.strategy=ddp.") from error
        return model

    def name(self) -> str:
        return "fsdp"

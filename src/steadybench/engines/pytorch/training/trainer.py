"""The step of training, as it is timed, and what it holds."""

import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from statistics import fmean
from typing import Any

import torch

from steadybench.config.training import TrainingConfig
from steadybench.core.errors import Unsupported
from steadybench.engines.pytorch.module import Step, floats_in
from steadybench.engines.pytorch.training import checkpointing, optimizers
from steadybench.engines.pytorch.training.strategies import KEY, Alone, Ddp, Fsdp, trainable
from steadybench.engines.pytorch.training.zero import Zero
from steadybench.hf.models import census
from steadybench.measure.engine import Arrays, Outcome

_STRATEGIES = {None: Ddp, "ddp": Ddp, "fsdp": Fsdp}


class SavedTensors(torch.autograd.graph.saved_tensors_hooks):
    """Sees what autograd keeps for the backward pass, other than weights."""

    def __init__(self) -> None:
        super().__init__(self._see, lambda tensor: tensor)
        self._storages: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def _see(self, tensor: torch.Tensor) -> torch.Tensor:
        is_weight = isinstance(tensor._base if tensor._base is not None else tensor, torch.nn.Parameter)
        if not is_weight and type(tensor) is torch.Tensor and tensor.layout == torch.strided:
            self._storages.add(tensor.untyped_storage())
        return tensor if tensor.is_leaf else tensor.detach()  # an output that held itself would never be freed

    def held(self) -> int:
        return sum(storage.nbytes() for storage in self._storages)


class Trainer(Step):
    """The last step, since a strategy wraps the finished model."""

    key = "scenario=training"
    optional = True
    _checkpointed = 0
    _loss = "own"

    def prepare(self, loader: dict[str, Any]) -> None:
        scenario = self.session.experiment.scenario
        assert isinstance(scenario, TrainingConfig)
        self.scenario, self.engine.trainer = scenario, self
        self._make_optimizer = partial(
            optimizers.kind_of(scenario, self.engine.device.type), **scenario.optimizer_arguments
        )
        kind = _STRATEGIES.get(scenario.strategy, Zero) if self.session.distributed else Alone
        self._strategy = kind(self, scenario)

    def apply(self, model: Any) -> Any:
        if any(torch.nn.parameter.is_lazy(weight) for weight in model.parameters()):
            raise Unsupported("The module has lazy layers, whose weights do not exist yet. Call it in the factory.")
        self._trainable = sum(weight.numel() for weight in trainable(model))
        if not self._trainable:
            raise Unsupported("No weight of the model requires a gradient, so there is nothing to train. Unfreeze one.")
        if self.scenario.gradient_checkpointing:
            self._checkpointed = checkpointing.enable(self.engine.base)
        return self._strategy.adopt(model, self._make_optimizer)

    def bind(self, batches: Sequence[Arrays]) -> None:
        """Put the batches of the next steps on the device. One that comes several times is there once."""
        bound = {key: self.engine.bind_batch(batch) for key, batch in {id(each): each for each in batches}.items()}
        self._calls = [bound[id(batch)] for batch in batches]

    def step(self, mark: Callable[[], None]) -> list[torch.Tensor]:
        """All that is timed. It calls `mark` after each pass, and gives each batch's loss without waiting for it."""
        strategy, losses = self._strategy, []
        for number, call in enumerate(self._calls, 1):
            is_last = number == len(self._calls)
            with nullcontext() if is_last else strategy.accumulating():
                loss = self._loss_of(call)
                mark()
                strategy.backward(loss, is_last)
            losses.append(loss.detach().clone())  # a CUDA graph reuses its output
            mark()
        strategy.update()
        return losses

    def _loss_of(self, call: Callable[[], Any]) -> torch.Tensor:
        try:
            output = call()
        except RuntimeError as error:
            if "find_unused_parameters" not in str(error):
                raise
            raise Unsupported(
                f"Some weights get no gradient, and DDP waits for them. Set {KEY}.find_unused_parameters=true."
            ) from None
        loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
        if loss is None:
            loss = self._loss_from(output)
        if not loss.requires_grad:
            raise Unsupported("The loss depends on no weight that is trained. Look for a detach or a no_grad.")
        return loss.mean() if loss.ndim else loss

    def _loss_from(self, output: Any) -> torch.Tensor:
        """For an output with nothing named `loss`."""
        if self.engine.workload.inputs:
            name = type(self.engine.base).__name__
            raise Unsupported(f"{name} gives no loss for its labels. Give it one of your own through model=custom.")
        if not (tensors := [tensor for tensor in floats_in(output) if tensor.requires_grad]):
            raise Unsupported(
                "The module returns nothing that depends on a trained weight, so it has no loss. Return a loss, or an "
                "output that has not been detached."
            )
        if single := [tensor for tensor in tensors if not tensor.ndim]:
            return single[0]
        self._loss = "mean_square"
        return tensors[0].float().square().mean()

    def outcome(self, losses: list[torch.Tensor]) -> Outcome:
        return Outcome(fmean(loss.item() for loss in losses), self._strategy.has_updated())

    def state_bytes(self) -> int:
        return census.bytes_in(self._strategy.state())

    def weigh(self) -> dict[str, int]:
        """One more step. Each size is the most after any of its passes."""
        saved, sizes = SavedTensors(), {"gradients": 0, "activations": 0}

        def look() -> None:
            sizes["gradients"] = max(sizes["gradients"], census.bytes_in(self._strategy.gradients()))
            sizes["activations"] = max(sizes["activations"], saved.held())

        with saved:
            self.step(look)
        sizes["optimizer"] = self.state_bytes()
        return {f"memory.{name}": size for name, size in sizes.items()}

    def effective(self, model: Any) -> dict[str, Any]:
        strategy = self._strategy
        return {
            "trainable_parameters": self._trainable,
            "optimizer": optimizers.described(strategy.optimizer),
            "checkpointed_modules": self._checkpointed,
            "max_grad_norm": self.scenario.max_grad_norm,
            "loss": self._loss,
            "loss_scaling": strategy.scales_loss,
            "strategy": strategy.name(),
        }

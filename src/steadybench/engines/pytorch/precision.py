"""How the numbers are computed: the dtype of the weights, dropout, TensorFloat-32 and mixed precision."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from steadybench.engines.pytorch.module import Step
from steadybench.hf.models import census

# The older flags. Once the newer precision API has been used, libraries that read these raise an error.
_TF32_FLAGS: tuple[Any, ...] = (torch.backends.cuda.matmul, torch.backends.cudnn)
_AMPERE = (8, 0)


class Dtype(Step):
    key = "backend.torch_dtype"

    def prepare(self, loader: dict[str, Any]) -> None:
        asked = getattr(self.session.experiment.quantization, "torch_dtype", None) or self.config.torch_dtype or "auto"
        loader["dtype"] = "auto" if asked == "auto" else getattr(torch, asked)
        self._loader = loader  # a later step may leave the dtype to the checkpoint

    def effective(self, model: Any) -> dict[str, Any]:
        dtypes, asked = census.float_dtypes(model), census.dtype_name(self._loader["dtype"])
        if dtypes and asked not in ("auto", dtypes[0]):
            self.session.warn(
                "dtype_differs",
                f"{asked} was asked for, but most of the unquantized weights are {dtypes[0]}, because the model "
                "or another option keeps them so. Read these figures as those of mixed dtypes.",
            )
        return {"dtype": dtypes[0] if dtypes else None, "dtypes": dtypes}


class EvalMode(Step):
    key = "backend.eval_mode"
    _is_fixed = False

    def apply(self, model: Any) -> Any:
        # Also when it is true: an adapter's layers are made in training mode.
        try:
            model.train(self.engine.trains or not self.config.eval_mode)
        except NotImplementedError:
            self._is_fixed = True
            if self.engine.trains or not self.config.eval_mode:
                self.session.note(self.key, "an exported module keeps the mode in which it was exported")
        return model

    def effective(self, model: Any) -> dict[str, Any]:
        if self._is_fixed:
            return {}
        evaluating = not self.engine.base.training
        if evaluating and not self.config.eval_mode:
            self.session.warn(
                "eval_mode_forced",
                "backend.eval_mode=false was asked for, but another option put the model in evaluation mode, so "
                "dropout was off. Remove the key.",
            )
        return {"eval_mode": evaluating}


class Tf32(Step):
    key = "backend.allow_tf32"

    def prepare(self, loader: dict[str, Any]) -> None:
        if self.engine.device.type == "cuda":
            for flags in _TF32_FLAGS:
                self.session.cleanup.callback(setattr, flags, "allow_tf32", flags.allow_tf32)
                flags.allow_tf32 = self.config.allow_tf32
        elif self.config.allow_tf32:
            self.session.note(self.key, f"TF32 is for CUDA, and the device is {self.engine.device}")

    def effective(self, model: Any) -> dict[str, Any]:
        device = self.engine.device
        if device.type != "cuda":
            return {"tf32": False}
        capable = torch.cuda.get_device_capability(device) >= _AMPERE
        used = capable and any(flags.allow_tf32 for flags in _TF32_FLAGS)
        if self.config.allow_tf32 and not capable:
            self.session.note(self.key, "this GPU is older than Ampere, and has no TF32")
        elif used != self.config.allow_tf32:
            self.session.warn(
                "tf32_differs",
                f"TF32 was {'on' if used else 'off'} against backend.allow_tf32. Check the model's own code, and the "
                "variable TORCH_ALLOW_TF32_CUBLAS_OVERRIDE.",
            )
        elif used and not any(weight.dtype == torch.float32 for weight in model.parameters()):
            self.session.note(self.key, "TF32 replaces float32 arithmetic, and the model has no float32 weight")
        return {"tf32": used}


class Autocast(Step):
    key = "backend.autocast_enabled"
    _seen: str | None = None

    def prepare(self, loader: dict[str, Any]) -> None:
        if self.config.autocast_enabled:
            self._context()  # torch refuses a dtype that the GPU lacks

    def _context(self) -> torch.autocast:
        name = self.config.autocast_dtype
        return torch.autocast(self.engine.device.type, getattr(torch, name) if name else None)

    def wrap(self, call: Callable[..., Any]) -> Callable[..., Any]:
        # One context around all calls would keep the cast weights, and hide their time and their memory.
        return self._context()(call) if self.config.autocast_enabled else call

    @contextmanager
    def probing(self) -> Iterator[None]:
        base = self.engine.base
        with ExitStack() as hooks:
            if isinstance(base, torch.jit.ScriptModule):  # it takes no hook
                self.wrap(self._see)(base, ())
            for module in (base, *base.children()):
                if not isinstance(module, torch.jit.ScriptModule):
                    hooks.enter_context(module.register_forward_pre_hook(self._see))
            yield

    def _see(self, module: Any, args: Any) -> None:
        kind = self.engine.device.type
        if torch.is_autocast_enabled(kind):
            self._seen = census.dtype_name(torch.get_autocast_dtype(kind))

    def effective(self, model: Any) -> dict[str, Any]:
        if self.config.autocast_enabled and not self._seen:
            self.session.warn(
                "autocast_off",
                f"PyTorch turned autocast off on {self.engine.device}, so the model ran in its own dtype. "
                "Try another backend.autocast_dtype.",
            )
        return {"autocast": self._seen}

"""Mixed precision."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from steadybench.engines.pytorch.step import Step
from steadybench.hf.models.census import dtype_name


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
            self._seen = dtype_name(torch.get_autocast_dtype(kind))

    def effective(self, model: Any) -> dict[str, Any]:
        if self.config.autocast_enabled and not self._seen:
            self.session.warn(
                "autocast_off",
                f"PyTorch turned autocast off on {self.engine.device}, so the model ran in its own dtype. "
                "Try another backend.autocast_dtype.",
            )
        return {"autocast": self._seen}

"""`low_cpu_mem_usage`, which transformers 5 takes and drops."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch.nn.modules.module import register_module_parameter_registration_hook

from steadybench.engines.pytorch.step import Step


class LowMemory(Step):
    key = "backend.low_cpu_mem_usage"
    _built_empty: bool | None = None

    def prepare(self, loader: dict[str, Any]) -> None:
        if self.config.low_cpu_mem_usage is not None:
            loader["low_cpu_mem_usage"] = self.config.low_cpu_mem_usage

    def loading(self) -> AbstractContextManager[Any]:
        if self.config.low_cpu_mem_usage is None:
            return nullcontext()
        return register_module_parameter_registration_hook(self._see)

    def _see(self, module: Any, name: str, parameter: Any) -> None:
        if not self._built_empty and parameter is not None:
            self._built_empty = parameter.is_meta

    def effective(self, model: Any) -> dict[str, Any]:
        if self.config.low_cpu_mem_usage is None:
            return {}
        how = "built empty and filled tensor by tensor" if self._built_empty else "built in full and then filled"
        self.session.warn(
            "option_ignored",
            f"transformers ignores backend.low_cpu_mem_usage: the model was {how}, as it is with either value. "
            "Remove the key.",
        )
        return {"low_cpu_mem_usage": self._built_empty}

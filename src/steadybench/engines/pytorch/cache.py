"""The key-value cache of generate."""

import importlib
from contextlib import AbstractContextManager
from typing import Any

from transformers import cache_utils

from steadybench.core.errors import Unsupported, missing_package
from steadybench.engines.pytorch.step import Step

_QUANTIZERS = {"quanto": ("optimum.quanto", "optimum-quanto"), "hqq": ("hqq", "hqq")}


def _kind(cache: Any) -> str:
    """The `cache_implementation` that makes such a cache; the class's name for a model's own."""
    cache = getattr(cache, "self_attention_cache", cache)
    offloaded = getattr(cache, "offloading", False)
    return {
        cache_utils.DynamicCache: "offloaded" if offloaded else "dynamic",
        cache_utils.StaticCache: "offloaded_static" if offloaded else "static",
        cache_utils.QuantizedCache: "quantized",
    }.get(type(cache), type(cache).__name__)


class Cache(Step):
    key = "backend.cache_implementation"
    _seen: str | None = None

    @property
    def _asked(self) -> str | None:
        return self.config.cache_implementation if self.engine.workload.method == "generate" else None

    def prepare(self, loader: dict[str, Any]) -> None:
        asked = self._asked
        if asked is None:
            if self.config.cache_implementation:
                self.session.note(self.key, f"the method is {self.engine.workload.method}")
        elif asked.startswith("offloaded") and self.engine.device.type != "cuda":
            raise Unsupported(
                f"{self.key}={asked} moves the cache off a CUDA GPU, and the device is {self.engine.device}. "
                "Use dynamic or static."
            )
        elif asked.endswith("static") and self.engine.source.config.model_type == "blip":
            raise Unsupported(f"{self.key}={asked} has no room for the image's tokens in BLIP. Use dynamic.")
        elif asked == "quantized":
            name = (self.engine.workload.kwargs.get("cache_config") or {}).get("backend", "quanto")
            module, package = _QUANTIZERS.get(str(name).lower(), _QUANTIZERS["quanto"])
            try:
                importlib.import_module(module)
            except ImportError:
                raise missing_package(f"{self.key}=quantized", package) from None

    def apply(self, model: Any) -> Any:
        if self._asked:
            self.engine.stepping.generation_config.cache_implementation = self._asked
        return model

    def probing(self) -> AbstractContextManager[Any]:
        hook: AbstractContextManager[Any] = self.engine.stepping.register_forward_hook(self._see)
        return hook

    def _see(self, module: Any, args: Any, output: Any) -> None:
        for part in output.values() if isinstance(output, dict) else ():
            if isinstance(part, cache_utils.Cache):
                self._seen = _kind(part)

    def effective(self, model: Any) -> dict[str, Any]:
        if self.engine.workload.method != "generate":
            return {}
        if self._asked not in (None, self._seen):
            used = f"a {self._seen} one" if self._seen else "none"
            self.session.warn(
                "cache_differs",
                f"A {self._asked} cache was asked for, but generate used {used}. The model, an adapter or "
                f"use_cache=false decided that; remove {self.key} or the cause.",
            )
        return {"cache": self._seen}

"""Kernels from the hub, which transformers and bitsandbytes would otherwise fetch and run unasked."""

import sys
from contextlib import AbstractContextManager
from typing import Any

from transformers.utils import is_kernels_available

from steadybench.config.pytorch import BNB_INTERNALS
from steadybench.core.errors import Unsupported, missing_package
from steadybench.engines.pytorch.outline import outline
from steadybench.engines.pytorch.step import Step
from steadybench.hf.models import hub, internals

_ANY_REPOSITORY = "kernels-community/activation"


def _loaded() -> set[str]:
    """The hub's kernels in this process, each as REPOSITORY@COMMIT."""
    kernels = sys.modules["kernels"].get_loaded_kernels() if is_kernels_available() else ()
    return {f"{k.repo_info.repo_id}@{k.repo_info.revision}" if k.repo_info else str(k.metadata.name) for k in kernels}


class HubKernels(Step):
    """It comes after the steps that import bitsandbytes."""

    key = "backend.use_kernels"
    _trouble: str | None = None

    def __init__(self, engine: Any) -> None:
        super().__init__(engine)
        # A kernel that the user names, or that a quantized format needs, is loaded without this option.
        self._earlier = set() if self.config.wants_kernels else _loaded()

    def prepare(self, loader: dict[str, Any]) -> None:
        wanted = loader["use_kernels"] = self.config.wants_kernels
        if wanted and not is_kernels_available():
            raise missing_package(self.key, "kernels")
        self._trouble = hub.ask(_ANY_REPOSITORY).trouble if wanted else None
        try:
            with hub.offline_if(self._trouble):
                if wanted:  # fetched now, they are at hand when the model is loaded
                    internals.add_hub_kernels(outline(self.engine), self.engine.device)
                if bitsandbytes := sys.modules.get(BNB_INTERNALS):
                    bitsandbytes.use_hub_kernel(wanted and self._in_4_bits_on_cpu)
        except Exception as error:
            cause = f"they are not in the cache, and {self._trouble}" if self._trouble else " ".join(str(error).split())
            raise Unsupported(
                f"{self.key}=true could not get its kernels: {cause[:400].rstrip('.')}. Run it with the hub in reach, "
                "or remove the key."
            ) from error

    @property
    def _in_4_bits_on_cpu(self) -> bool:
        stored = vars(self.engine.source.config).get("quantization_config") or {}
        four_bits = (vars(self.session.experiment.quantization) | stored).get("load_in_4bit")
        return bool(four_bits) and self.engine.device.type == "cpu"

    def loading(self) -> AbstractContextManager[Any]:
        return hub.offline_if(self._trouble)

    def effective(self, model: Any) -> dict[str, Any]:
        kernels = sorted(_loaded() - self._earlier)
        if self.config.wants_kernels and not kernels:
            self.session.note(self.key, "the hub has no kernel for this model on this device")
        return {"kernels": kernels}

"""BetterTransformer: PyTorch's fused encoder layers, which skip padding."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers

from steadybench.engines.pytorch import fused_encoder
from steadybench.engines.pytorch.step import Step

logger = logging.getLogger(__name__)


class BetterTransformer(Step):
    key = "backend.to_bettertransformer"
    _wanted = False
    _ran = False
    _skipped_padding = False

    def prepare(self, loader: dict[str, Any]) -> None:
        if not self.config.to_bettertransformer:
            return
        if why := self._obstacle():
            self._give_up(why)
        else:
            self._wanted = True
            loader["attn_implementation"] = "eager"

    def _obstacle(self) -> str | None:
        config = self.engine.source.config
        if self.engine.device.type == "mps":
            return "PyTorch has no fused encoder on MPS"
        for name in ("output_attentions", "output_hidden_states"):
            if self.engine.workload.kwargs.get(name, getattr(config, name, False)):
                return f"the fused layers cannot serve {name}"
        return fused_encoder.obstacle(config)

    def _give_up(self, why: str) -> None:
        self._wanted = False
        self.session.warn(
            "bettertransformer_off",
            f"BetterTransformer did not run: {why}. These are the figures without it; remove {self.key}.",
        )

    def apply(self, model: Any) -> Any:
        if self._wanted:
            try:
                fused_encoder.fuse(self.engine.base)
            except Exception as error:
                if transformers.logging.get_verbosity() <= logging.DEBUG:  # the one switch that reaches a worker
                    logger.setLevel(logging.DEBUG)
                logger.debug("The conversion to BetterTransformer failed.", exc_info=True)
                self._give_up(f"the conversion failed ({' '.join(str(error).split())[:200]})")
        return model

    @contextmanager
    def probing(self) -> Iterator[None]:
        """PyTorch leaves its fast path in silence, and a hook is one of its reasons, so the operator is watched."""
        operator = torch._transformer_encoder_layer_fwd

        def watched(source: torch.Tensor, *args: Any) -> Any:
            self._ran, self._skipped_padding = True, source.is_nested
            return operator(source, *args)

        vars(torch)[operator.__name__] = watched if self._wanted else operator
        try:
            yield
        finally:
            vars(torch)[operator.__name__] = operator

    def effective(self, model: Any) -> dict[str, Any]:
        if self._wanted and not self._ran:
            self._give_up("the layers were swapped, but PyTorch did not take their fast path")
        gelu = any(getattr(layer, "activation", None) is torch.nn.functional.gelu for layer in model.modules())
        if self._ran and gelu and self.engine.device.type == "cuda":
            self.session.warn(
                "gelu_approximated",
                "On CUDA the fused layers compute GELU by its tanh approximation, so the outputs differ a little "
                "from the original model's. The timings hold; check the quality before you deploy it.",
            )
        return {"bettertransformer": self._ran} | ({"skips_padding": self._skipped_padding} if self._ran else {})

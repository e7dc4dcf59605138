"""The attention implementation."""

import re
from typing import Any

from steadybench.core.errors import Unsupported
from steadybench.engines.pytorch.outline import outline
from steadybench.engines.pytorch.step import Step
from steadybench.hf.models import internals


class Attention(Step):
    key = "backend.attn_implementation"

    def prepare(self, loader: dict[str, Any]) -> None:
        asked = self.config.attn_implementation
        if asked is None:
            return
        if re.fullmatch(r"flash_attention_\d", asked) and self.engine.device.type != "cuda":
            raise Unsupported(
                f"backend.attn_implementation={asked} needs a CUDA GPU and the flash-attn package, and the device is "
                f"{self.engine.device}. Use sdpa or eager."
            )
        outline(self.engine, asked)  # a model refuses what it cannot run as it is built
        loader["attn_implementation"] = asked

    def effective(self, model: Any) -> dict[str, Any]:
        asked, used = self.config.attn_implementation, internals.attention(self.engine.base.config)
        if not any(re.search("att(n|ention)", f"{path} {type(part)}", re.I) for path, part in model.named_modules()):
            used = None
            if asked:
                self.session.note(self.key, "this model has no attention layer")
        elif asked not in (None, used):
            self.session.warn(
                "attention_differs",
                f"{asked} attention was asked for, but transformers used {used}. Read these as the figures of {used}.",
            )
        return {"attention": used}

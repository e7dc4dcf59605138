"""The dtype of the weights."""

from typing import Any

import torch

from steadybench.engines.pytorch.step import Step
from steadybench.hf.models import census


class Dtype(Step):
    key = "backend.torch_dtype"

    @property
    def _asked(self) -> str:
        return getattr(self.session.experiment.quantization, "torch_dtype", None) or self.config.torch_dtype or "auto"

    def prepare(self, loader: dict[str, Any]) -> None:
        loader["dtype"] = "auto" if self._asked == "auto" else getattr(torch, self._asked)

    def effective(self, model: Any) -> dict[str, Any]:
        dtypes = census.float_dtypes(model)
        if dtypes and self._asked not in ("auto", dtypes[0]):
            self.session.warn(
                "dtype_differs",
                f"{self._asked} was asked for, but most of the unquantized weights are {dtypes[0]}, because the model "
                "or another option keeps them so. Read these figures as those of mixed dtypes.",
            )
        return {"dtype": dtypes[0] if dtypes else None, "dtypes": dtypes}

"""Splitting the model over the ranks."""

import dataclasses
import importlib
from typing import Any

import torch
import torch.distributed as dist

from steadybench.core import swap
from steadybench.core.errors import Unsupported
from steadybench.engines.pytorch.outline import outline
from steadybench.engines.pytorch.step import Step


class Splitting(Step):
    """What the ways of splitting share. Each is judged by the sizes that the weights really have on this rank."""

    key: str

    @property
    def world_size(self) -> int:
        return dist.get_world_size() if self.session.distributed else 1

    def outline(self) -> Any:
        """The whole model, without weights. Its sizes are remembered."""
        model = outline(self.engine)
        self._whole = {name: weight.numel() for name, weight in model.named_parameters(remove_duplicate=False)}
        self._parameters = sum(weight.numel() for weight in model.parameters())
        return model

    def sharded_modules(self) -> set[str]:
        return {
            name.rpartition(".")[0]
            for name, weight in self.engine.base.named_parameters(remove_duplicate=False)
            if (weight.to_local() if hasattr(weight, "to_local") else weight).numel() < self._whole.get(name, 0)
        }

    def census(self) -> dict[str, Any]:
        sharded = len(self.sharded_modules())
        if self.world_size > 1 and not sharded:
            self.session.warn(
                "nothing_sharded",
                f"{self.key} split no layer of this model, so each rank ran a whole copy. Use launcher=process.",
            )
        return {"sharded_modules": sharded, "parameters": self._parameters}


class TensorParallel(Splitting):
    key = "backend.tp_plan"

    def prepare(self, loader: dict[str, Any]) -> None:
        if not self.config.tp_plan:
            return
        model = self.outline()
        if not model.base_model._tp_plan:
            raise Unsupported(
                f"backend.tp_plan=auto needs a plan, and transformers has none for a {model.config.model_type} model. "
                "Try backend.deepspeed_inference=true, or a model such as Llama, Mistral or Qwen."
            )
        self._require_whole_heads(model.config.get_text_config())
        for module in ("torch.distributed.tensor", "torch.distributed.tensor.parallel"):
            importlib.import_module(module)
        if self.engine.device.type == "cpu" and torch._C._get_accelerator().type != "cpu":
            # transformers builds its mesh on the accelerator that torch was compiled for, present or not.
            cpu = swap.items(vars(torch._C), {"_get_accelerator": lambda *_: self.engine.device})
            self.session.cleanup.enter_context(cpu)
        del loader["device_map"]
        settings = importlib.import_module("transformers.distributed").DistributedConfig
        if "tp_plan" in {field.name for field in dataclasses.fields(settings)}:
            loader["distributed_config"] = settings(tp_size=self.world_size, tp_plan=self.config.tp_plan)
        else:
            loader["tp_plan"] = self.config.tp_plan

    def _require_whole_heads(self, config: Any) -> None:
        counts = {name: getattr(config, name, None) for name in ("num_attention_heads", "num_key_value_heads")}
        heads = {name: count for name, count in counts.items() if isinstance(count, int)}
        for name, count in heads.items():
            if count % self.world_size:
                fitting = [str(n) for n in range(2, count + 1) if not any(each % n for each in heads.values())]
                way_out = f"Use {' or '.join(fitting)} ranks, or another model" if fitting else "Use another model"
                raise Unsupported(
                    f"backend.tp_plan cannot share {name}={count} evenly among {self.world_size} ranks. {way_out}."
                )

    def effective(self, model: Any) -> dict[str, Any]:
        return self.census() if self.config.tp_plan else {"sharded_modules": 0}

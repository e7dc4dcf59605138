"""A fresh PEFT adapter. Its weights are untrained, which changes no timing."""

import importlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import fields
from typing import Any

from transformers import StoppingCriteriaList

from steadybench.config.pytorch import BNB_INTERNALS
from steadybench.core.errors import Unsupported, suggest
from steadybench.engines.pytorch.base import cause
from steadybench.engines.pytorch.module import Step, matching, refuse_unknown, require
from steadybench.hf.models import census
from steadybench.hf.models.hub import read_json

VIRTUAL_TOKENS = 20
_TASK_TYPES = {
    "AutoModel": "FEATURE_EXTRACTION",
    "AutoModelForCausalLM": "CAUSAL_LM",
    "AutoModelForQuestionAnswering": "QUESTION_ANS",
    "AutoModelForSeq2SeqLM": "SEQ_2_SEQ_LM",
    "AutoModelForSequenceClassification": "SEQ_CLS",
    "AutoModelForTokenClassification": "TOKEN_CLS",
}


def _import_peft(needed_by: str, kind: str) -> Any:
    """With what it would import on making its first layer, where that exists."""
    for module in (BNB_INTERNALS, f"peft.tuners.{kind.lower()}.bnb", "peft.utils.transformers_weight_conversion"):
        with suppress(ImportError):
            importlib.import_module(module)
    return require("peft", needed_by, "peft")


class _NeverCopied(StoppingCriteriaList):
    """peft deep-copies the arguments of a prompt-tuned encoder-decoder, and a copy of the token clock tells nothing."""

    def __deepcopy__(self, memo: Any) -> "_NeverCopied":
        return self


class Adapters(Step):
    key = "backend.peft_config"
    _adapter: Any = None

    def prepare(self, loader: dict[str, Any]) -> None:
        name, settings = self.config.peft_type, dict(self.config.peft_config)
        checkpoint = self.engine.source.checkpoint
        if saved := checkpoint and checkpoint.at_hand("adapter_config.json"):  # transformers loads it with the model
            _import_peft("The adapter beside this checkpoint", str(read_json(saved).get("peft_type")))
        if name is None:
            return
        self._peft = _import_peft(f"backend.peft_type={name}", name)
        classes = {kind.value: cls for kind, cls in self._peft.PEFT_TYPE_TO_CONFIG_MAPPING.items()}
        if name not in classes:
            raise Unsupported(f"backend.peft_type={name} is not known to peft. {suggest(name, sorted(classes))}")
        refuse_unknown(self.key, settings, [item.name for item in fields(classes[name]) if item.init], name)
        # peft is content when one name of a list matches.
        for key in ("target_modules", "modules_to_save", "feedforward_modules"):
            if isinstance(settings.get(key), list):
                matching(settings[key], self.engine.outline(), f"{self.key}.{key}")
        task_type = _TASK_TYPES.get(self.engine.task.auto_class)
        if issubclass(classes[name], self._peft.PromptLearningConfig):
            settings = {"task_type": task_type, "num_virtual_tokens": VIRTUAL_TOKENS} | settings
            self._check_prompt(settings)
        elif task_type == "CAUSAL_LM":  # other tasks need no wrapper of their own, which would copy their head
            settings.setdefault("task_type", task_type)
        self._adapter = classes[name](**settings)

    def _check_prompt(self, settings: dict[str, Any]) -> None:
        workload, config = self.engine.workload, self.engine.source.config.get_text_config()
        if not settings["task_type"] or "input_ids" not in workload.inputs:
            raise Unsupported(
                f"backend.peft_type={self.config.peft_type} adds virtual tokens, which peft cannot do for the task "
                f"{self.engine.task.name}. Use a type that changes layers, such as LORA."
            )
        virtual, context = settings["num_virtual_tokens"], getattr(config, "max_position_embeddings", None)
        new = 0 if config.is_encoder_decoder else workload.kwargs.get("max_new_tokens", 0)
        length = workload.inputs["input_ids"].shape[-1] + new
        if context and virtual + length > context:
            raise Unsupported(
                f"{self.key}.num_virtual_tokens={virtual} and the call's {length} tokens are more than the model's "
                f"context of {context}. Lower it, or scenario.input_shapes.sequence_length."
            )

    def apply(self, model: Any) -> Any:
        if self._adapter is None:
            return model
        self._parameters_before = census.parameter_count(model)
        try:
            return self._peft.get_peft_model(model, self._adapter)
        except (ValueError, TypeError, NotImplementedError) as error:
            raise Unsupported(
                f"peft cannot add {self.config.peft_type} to this model: {cause(error)}. "
                f"Change {self.key}; target_modules there names the layers to adapt."
            ) from error

    def wrap(self, call: Callable[..., Any]) -> Callable[..., Any]:
        if not (self._adapter and self._adapter.is_prompt_learning):
            return call

        def with_shared_criteria(**kwargs: Any) -> Any:
            if "stopping_criteria" in kwargs:
                kwargs["stopping_criteria"] = _NeverCopied(kwargs["stopping_criteria"])
            return call(**kwargs)

        return with_shared_criteria

    def effective(self, model: Any) -> dict[str, Any]:
        found: dict[str, Any] = {"adapter_modules": len(census.adapter_modules(model))}
        if active := self._adapter:
            found["peft_type"] = active.peft_type.value
            found["adapter_parameters"] = census.parameter_count(model) - self._parameters_before
            if active.is_prompt_learning:
                found["virtual_tokens"] = active.num_virtual_tokens
        return found

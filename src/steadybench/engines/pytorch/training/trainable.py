"""What a transformers model needs before it can be trained."""

from typing import Any

from steadybench.config.training import TrainingConfig
from steadybench.core.errors import Unsupported
from steadybench.engines.pytorch.module import Step
from steadybench.engines.pytorch.training import checkpointing
from steadybench.hf.models import internals
from steadybench.hf.models.source import Source
from steadybench.measure.session import Session


def check(session: Session, source: Source) -> None:
    """Refuses what the model's small files already tell."""
    experiment = session.experiment
    scenario, backend = experiment.scenario, experiment.backend
    assert isinstance(scenario, TrainingConfig)
    if scenario.gradient_checkpointing:
        checkpointing.require_support(source.task_class)
        if (source.adapter.kind if source.adapter else vars(backend).get("peft_type")) == "PREFIX_TUNING":
            raise Unsupported(
                "Prefix tuning works through the KV cache, which checkpointing drops. "
                "Remove scenario.gradient_checkpointing."
            )
    asked = experiment.quantization.name != "none" or backend.changed("quantization_config")
    if not (asked or internals.stored_method(source.config)):
        return
    if not (backend.changed("peft_type") or (source.adapter and not backend.merge_adapter)):
        raise Unsupported("Quantized weights cannot be trained. Add backend.peft_type=lora, to train adapters on them.")
    if scenario.shards:
        raise Unsupported(
            f"scenario.strategy={scenario.strategy} cannot shard a quantized model. Use scenario.strategy=ddp."
        )


class Trainable(Step):
    key = "scenario=training"
    optional = True

    def prepare(self, loader: dict[str, Any]) -> None:
        check(self.session, self.engine.source)
        scenario = self.session.experiment.scenario
        if isinstance(scenario, TrainingConfig) and scenario.strategy == "fsdp":
            loader["device_map"] = {"": "cpu"}  # it moves one block at a time, so no GPU ever holds the whole model

    def apply(self, model: Any) -> Any:
        base, quantizer = self.engine.base, getattr(self.engine.base, "hf_quantizer", None)
        if any(weight.is_meta for weight in base.parameters()):
            raise Unsupported(
                "backend.device_map has offloaded some weights, and those cannot be trained. Remove it; to fit the "
                "model, use adapters on a quantized one, or scenario.strategy=fsdp over several GPUs."
            )
        if quantizer and not quantizer.is_trainable:
            raise Unsupported(
                f"No gradient passes through layers that {internals.loaded_method(base)} has quantized. "
                "Use quantization=bnb_nf4 on the unquantized model."
            )
        if self.config.merge_adapter and self.engine.source.adapter:  # peft has left the weights frozen
            model.requires_grad_(True)
        return model

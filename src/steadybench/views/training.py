"""What a result's heading says of how the model was trained."""

from collections.abc import Iterator

from steadybench.core.result import Effective
from steadybench.views import units
from steadybench.views.document import Line

_STRATEGIES = {"ddp": "DDP", "fsdp": "FSDP", **{f"zero{stage}": f"ZeRO stage {stage}" for stage in (1, 2, 3)}}


def times_the_batch(effective: Effective) -> str:
    """How a batch becomes the samples of a step, where they differ."""
    if effective.get("samples_per_step") in (None, effective["input_shapes"]["batch_size"]):
        return ""
    factors = {"accumulated": effective["gradient_accumulation_steps"], "ranks": effective["world_size"]}
    times = "".join(f" × {number} {name}" for name, number in factors.items() if number > 1)
    return f"{times} = {effective['samples_per_step']:,}"


def _facts(effective: Effective) -> Iterator[str]:
    trained, whole = effective["trainable_parameters"], effective.get("parameters") or 0
    part = f"{units.quantity(trained, 'count')} parameters ({units.quantity(trained / max(whole, 1), 'share', 2)})"
    yield f"trains {part if trained < whole else 'every weight'}"
    yield effective["optimizer"]
    if strategy := effective.get("strategy"):
        yield _STRATEGIES.get(strategy, strategy)
    if modules := effective.get("checkpointed_modules"):
        yield f"checkpointing in {units.counted(modules, 'block')}"
    if norm := effective.get("max_grad_norm"):
        yield f"clipped at {norm:g}"
    if effective.get("loss_scaling"):
        yield "loss scaling"
    if effective.get("loss") == "mean_square":
        yield "the loss is the output's mean square"


def about(effective: Effective) -> list[Line]:
    return [Line(" · ".join(_facts(effective)))] if "trainable_parameters" in effective else []

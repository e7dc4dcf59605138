"""optimum-benchmark's training keys, most of them arguments of transformers' Trainer, as keys of our own."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from steadybench.config.optimum_onnx import translated
from steadybench.config.schema import Notices, checked, not_applicable
from steadybench.config.training import TrainingConfig
from steadybench.config.values import at_least, map_at
from steadybench.core.errors import ConfigError

_ARGUMENTS = "scenario.training_arguments"
_OVERRIDDEN = "_overridden_"
_STEPS, _WARMUP_STEPS = 140, 40  # its defaults
_SAME_VALUE = {
    "per_device_train_batch_size": "scenario.input_shapes.batch_size",
    **{key: f"scenario.{key}" for key in ("gradient_accumulation_steps", "gradient_checkpointing", "learning_rate")},
    "activation_checkpointing": "scenario.gradient_checkpointing",
    "weight_decay": "scenario.optimizer_kwargs.weight_decay",
    "adam_epsilon": "scenario.optimizer_kwargs.eps",
    "tf32": "backend.allow_tf32",
    "seed": "backend.seed",
    "torch_compile": "backend.torch_compile",
    "torch_compile_backend": "backend.torch_compile_config.backend",
    "torch_compile_mode": "backend.torch_compile_config.mode",
}
_OF_DDP = ("ddp_find_unused_parameters", "ddp_bucket_cap_mb", "ddp_static_graph")
_OPTIMIZERS = {"adamw_torch": "adamw", "adamw_torch_fused": "adamw_fused", "adamw_bnb_8bit": "adamw_8bit"}
OTHER_DEFAULTS = {
    "batch size 1, not 2": ("scenario.input_shapes.batch_size", f"{_ARGUMENTS}.per_device_train_batch_size"),
    "32 or 128 tokens, not 16": ("scenario.input_shapes.sequence_length", "scenario.dataset_shapes.sequence_length"),
    "the optimizer adamw, not adamw_fused": ("scenario.optimizer", f"{_ARGUMENTS}.optim"),
    "no clipping, not a norm of 1": ("scenario.max_grad_norm", f"{_ARGUMENTS}.max_grad_norm"),
}


def _zero(settings: Any) -> dict[str, Any]:
    """From DeepSpeed's config, or its file. `auto` is for the Trainer to fill in."""
    if not isinstance(settings, dict):
        try:
            settings = json.loads(Path(str(settings)).read_text())
        except (OSError, ValueError) as error:
            raise ConfigError(f"{_ARGUMENTS}.deepspeed cannot be read: {error}. Check the file.") from None
    return {key: value for key, value in map_at(settings, "zero_optimization").items() if value != "auto"}


def _of_ranks(arguments: dict[str, Any]) -> dict[str, Any]:
    if (settings := arguments.pop("deepspeed", None)) and (stage := (zero := _zero(settings)).pop("stage", 0)):
        if isinstance(settings, str) or len(settings) > 1:
            arguments["deepspeed, apart from zero_optimization"] = True
        return {"scenario.strategy": f"zero{stage}", "scenario.strategy_kwargs": zero}
    return {"scenario.strategy": "fsdp"} if arguments.pop("fsdp", None) else {}


def _of_arguments(arguments: dict[str, Any]) -> dict[str, Any]:
    """Takes out those that it has a key for."""
    ours = {key: value for name, key in _SAME_VALUE.items() if (value := arguments.pop(name, None)) is not None}
    if any(key.startswith("backend.torch_compile_config") for key in ours):
        ours["backend.torch_compile"] = True
    if name := arguments.pop("optim", None):
        ours["scenario.optimizer"] = _OPTIMIZERS.get(str(name), name)
    if norm := arguments.pop("max_grad_norm", None):
        ours["scenario.max_grad_norm"] = norm
    if arguments.keys() & {"adam_beta1", "adam_beta2"}:
        ours["scenario.optimizer_kwargs.betas"] = [arguments.pop("adam_beta1", 0.9), arguments.pop("adam_beta2", 0.999)]
    for dtype in ("bf16", "fp16"):
        if arguments.pop(dtype, None):
            ours |= {"backend.autocast_enabled": True, "backend.autocast_dtype": dtype}
    if arguments.pop("use_cpu", None):
        ours["backend.device"] = "cpu"
    return ours | _of_ranks(arguments)


def _of_steps(scenario: dict[str, Any], arguments: dict[str, Any]) -> dict[str, Any]:
    """The first call is the first of its warm-up steps."""
    given = {key: scenario.pop(key, None) for key in ("max_steps", "warmup_steps")}
    if (own := arguments.pop("max_steps", None)) not in (None, -1):
        given["max_steps"] = own
    steps, warmup = (checked(f"scenario.{key}", value, int | None, at_least(0)) for key, value in given.items())
    if steps is None and warmup is None:
        return {}
    steps, warmup = _STEPS if steps is None else steps, _WARMUP_STEPS if warmup is None else warmup
    if steps <= warmup:
        raise ConfigError(f"scenario.max_steps={steps} leaves no step after {warmup} warmup_steps. Raise it.")
    return {"scenario.iterations": steps - warmup, "scenario.warmup_runs": max(0, warmup - 1), "scenario.duration": 0}


def give_way(data: dict[str, Any], overridden: set[str]) -> None:
    """Note the keys that the command line sets. They win even at their defaults, where nothing else shows them."""
    if overridden and (arguments := map_at(data, _ARGUMENTS)):
        arguments[_OVERRIDDEN] = sorted({*overridden, *arguments.get(_OVERRIDDEN, ())})


def _put(data: dict[str, Any], key: str, value: Any) -> bool:
    """Unless the user has set that key of the scenario too."""
    *path, last = key.split(".")
    default = map_at({"scenario": TrainingConfig.defaults()}, ".".join(path)).get(last)
    with suppress(AttributeError):  # something else stands where a map should, which the dataclasses explain
        for part in path:
            data[part] = data.get(part) or {}
            data = data[part]
        if path[0] == "scenario" and data.get(last) not in (None, default, value):
            return False
        data.update({last: value})
    return True


def translate(data: dict[str, Any]) -> Notices:
    """Changes the plain config of a training point in place."""
    scenario = data["scenario"]
    arguments, shapes = (
        checked(f"scenario.{key}", scenario.pop(key, None), dict[str, Any])
        for key in ("training_arguments", "dataset_shapes")
    )
    if shapes.pop("dataset_size", None):
        yield not_applicable("scenario.dataset_shapes.dataset_size", "every step has the same random batch")
    ours = {f"scenario.input_shapes.{key}": size for key, size in shapes.items()}
    overridden = arguments.pop(_OVERRIDDEN, ())
    ours |= _of_steps(scenario, arguments) | _of_arguments(arguments)
    if map_at(data, "launcher").get("name") == "torchrun" and "scenario.strategy" not in ours:  # it is DDP
        ours |= {f"scenario.strategy_kwargs.{key[4:]}": value for key in _OF_DDP if (value := arguments.pop(key, None))}
    if taken := [f"{key}={value}" for key, value in ours.items() if key not in overridden and _put(data, key, value)]:
        yield translated(f"optimum-benchmark's training keys became {', '.join(taken)}.")
    if rest := [key for key, value in arguments.items() if value]:
        yield not_applicable(f"{_ARGUMENTS} ({', '.join(rest)})", "a plain loop is timed, with no Trainer")

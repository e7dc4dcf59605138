"""The PyTorch backend's keys."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, cast

from steadybench.config.backend import BackendConfig, device_for, device_map
from steadybench.config.custom import CustomConfig
from steadybench.config.dataset import local_path
from steadybench.config.libraries import likely_imports
from steadybench.config.quantization import BnbConfig, NoQuantization, resolve_map
from steadybench.config.scenario import InferenceConfig
from steadybench.config.schema import Notices, agreed, checked, option
from steadybench.config.values import at_least, dtype, one_of
from steadybench.core.errors import ConfigError, Unsupported, suggest

if TYPE_CHECKING:
    from steadybench.config.experiment import Experiment

BNB_INTERNALS = "steadybench.engines.pytorch.bnb_internals"  # bitsandbytes is imported only through it
_CACHES = ("dynamic", "static", "offloaded", "offloaded_static", "quantized")
_OLD_CACHE_NAMES = {
    **dict.fromkeys(("sliding_window", "hybrid", "hybrid_chunked"), "static"),
    **dict.fromkeys(("offloaded_hybrid", "offloaded_hybrid_chunked"), "offloaded_static"),
}
_COMPILE_ARGUMENTS: dict[str, Any] = {
    **dict.fromkeys(("backend", "mode", "name"), str | None),
    **dict.fromkeys(("fullgraph", "disable", "isolate_recompiles"), bool),
    "dynamic": bool | None,
    "options": dict[str, Any] | None,
    "recompile_limit": int,
}
# Loader arguments that mean the same as a key here. The rules and the labels need them in one place.
_FROM_MODEL_KWARGS = ("attn_implementation", "_attn_implementation", "cache_implementation", "low_cpu_mem_usage")
# Splitting replaces or wraps the layers that these keys place, replace or wrap themselves.
_CANNOT_BE_SPLIT = ("device_map", "to_bettertransformer", "peft_type")


def _engine_arguments(arguments: dict[str, Any]) -> dict[str, Any]:
    if arguments.get("dtype") is None:
        return arguments
    return arguments | {"dtype": dtype("float32", "float16", "bfloat16", "int8")(str(arguments["dtype"]))}


def _compile_arguments(given: dict[str, Any]) -> dict[str, Any]:
    arguments = {}
    for key, value in given.items():
        name = f"backend.torch_compile_config.{key}"
        if key not in _COMPILE_ARGUMENTS:
            raise ConfigError(f"Unknown key {name}. {suggest(key, _COMPILE_ARGUMENTS, 'keys')}")
        parse = at_least(1) if key == "recompile_limit" else None
        arguments[key] = checked(name, value, _COMPILE_ARGUMENTS[key], parse)
    return arguments


@dataclass(kw_only=True)
class PyTorchConfig(BackendConfig):
    """Runs a transformers model, or a module of your own, in PyTorch."""

    implementation: ClassVar[str] = "steadybench.engines.pytorch.engine.PyTorchEngine"
    distribution: ClassVar[str | None] = "torch"
    quantizations: ClassVar[tuple[str, ...]] = ("bnb_8bit", "bnb_4bit", "bnb_nf4")
    takes_adapters: ClassVar[bool] = True
    trains: ClassVar[bool] = True

    _target_: str = "steadybench.config.pytorch.PyTorchConfig"
    name: str = "pytorch"

    tp_plan: str | None = option(
        None,
        "`auto` splits the layers over the ranks, by the model's own plan. Needs `launcher=torchrun`.",
        one_of("auto"),
    )
    deepspeed_inference: bool = option(
        False, "Run in DeepSpeed's inference engine. Under `launcher=torchrun` it splits the model over the ranks."
    )
    deepspeed_inference_config: dict[str, Any] = option(
        dict,
        "The arguments of `deepspeed.init_inference`. `dtype` defaults to the model's, and `tensor_parallel.tp_size` "
        "to the number of ranks.",
        _engine_arguments,
    )
    no_weights: bool = option(
        False, "Build the model from its config with random weights. No weights are downloaded or read."
    )
    torch_dtype: str | None = option(
        None,
        "`float32`, `float16`, `bfloat16` or `auto`. The library's default is `auto`: the checkpoint's dtype.",
        dtype("float32", "float16", "bfloat16", "auto"),
    )
    device_map: Any = option(
        None,
        "Where the weights go, through accelerate: `auto`, `balanced`, `balanced_low_0`, `sequential`, one device, "
        "or a map from module paths to devices and `disk`.",
        device_map,
    )
    eval_mode: bool = option(True, "`false` leaves dropout on, as `scenario=training` always does.")
    low_cpu_mem_usage: bool | None = option(None, "Passed to the loader. transformers 5 ignores it, and the run warns.")
    attn_implementation: str | None = option(None, "`eager`, `sdpa`, `flash_attention_2`, … The library's by default.")
    use_kernels: bool = option(
        False, "Let transformers and bitsandbytes fetch kernels from the hub and run them. `effective` names them."
    )
    cache_implementation: str | None = option(
        None,
        "The cache of generate: `dynamic`, `static`, `offloaded`, `offloaded_static` or `quantized`.",
        lambda name: one_of(*_CACHES)(_OLD_CACHE_NAMES.get(name, name)),
    )
    draft_model: str | None = option(
        None, "A hub name or a folder: a smaller model that proposes tokens, for speculative decoding.", local_path
    )
    prompt_lookup: bool = option(False, "Speculative decoding that proposes tokens by finding them in the prompt.")
    draft_tokens: int | None = option(
        None, "The most tokens proposed in a step: 10 by `prompt_lookup`, 20 by a `draft_model`.", at_least(1)
    )
    allow_tf32: bool = option(False, "TF32 on CUDA, for matmul and cuDNN both. `false` turns both off.")
    autocast_enabled: bool = option(False, "Run each call under `torch.autocast`, on the CPU as on a GPU.")
    autocast_dtype: str | None = option(
        None, "`float16` or `bfloat16`. The device's own by default.", dtype("float16", "bfloat16")
    )
    torch_compile: bool = option(False, "Compile with `torch.compile`.")
    torch_compile_target: str = option(
        "forward",
        "`forward` (the method), `model` (the module with its hooks) or `regions` (each repeated block).",
        one_of("forward", "model", "regions"),
    )
    torch_compile_config: dict[str, Any] = option(
        dict,
        "`torch.compile`'s arguments: `backend`, `mode`, `fullgraph`, `dynamic`, `options`, `recompile_limit`, …",
        _compile_arguments,
    )
    to_bettertransformer: bool = option(
        False, "Swap an encoder's layers for PyTorch's fused ones, which skip padding. Needs eager attention."
    )
    quantization_config: dict[str, Any] = option(
        dict,
        "The `quantization` group as a map. `quant_method` picks `bitsandbytes` (or `bnb`), `torchao`, or any other "
        "method that transformers knows.",
    )
    quantization_scheme: str | None = option(
        None, "Deprecated: sets `quantization_config.quant_method`. With `bnb`, `llm_int8_threshold` defaults to 0."
    )
    peft_type: str | None = option(
        None, "Add a fresh adapter of any type that peft knows: `LORA`, `IA3`, `PREFIX_TUNING`, …", str.upper
    )
    peft_config: dict[str, Any] = option(dict, "The arguments of that type's config class in peft.")

    def __post_init__(self) -> None:
        super().__post_init__()
        self.compiles = self.torch_compile or self.deepspeed_inference
        self.splits_model = bool(self.tp_plan or self.deepspeed_inference)
        self.random_weights = self.no_weights

    @property
    def placement(self) -> str | dict[str, str] | None:
        return cast("str | dict[str, str] | None", self.device_map)

    @property
    def wants_kernels(self) -> bool:
        return bool(self.model_kwargs.get("use_kernels", self.use_kernels))

    def quantized_by(self, experiment: "Experiment") -> str:
        """The settings that ask for a quantization, as the user wrote them; empty if none does."""
        asked = experiment.asked.get("backend", {})
        keys = [f"backend.{key}" for key in ("quantization_scheme", "quantization_config") if asked.get(key)]
        if self.quantization_config:
            return " and ".join(keys) or "backend.model_kwargs"
        group = experiment.quantization
        return "" if isinstance(group, NoQuantization) else f"quantization={group.name}"

    def imports(self, experiment: "Experiment") -> tuple[str, ...]:
        quantizes = isinstance(experiment.quantization, BnbConfig)
        adapts = self.peft_type or self.adapter
        needs = {BNB_INTERNALS: quantizes or adapts, "peft": adapts} | dict.fromkeys(likely_imports(experiment), True)
        return self.engine_for(experiment).rpartition(".")[0], *(name for name, needed in needs.items() if needed)

    def engine_for(self, experiment: "Experiment") -> str:
        is_own = isinstance(experiment.model, CustomConfig)
        return "steadybench.engines.pytorch.own_module.OwnModuleEngine" if is_own else self.implementation

    def own_code_keys(self) -> tuple[str, ...]:
        return (
            *("device", "device_ids", "seed", "version", "intra_op_num_threads", "inter_op_num_threads"),
            *("torch_dtype", "eval_mode", "allow_tf32", "autocast_enabled", "autocast_dtype", "quantization_config"),
            *("torch_compile", "torch_compile_target", "torch_compile_config"),
        )

    def resolve(self) -> Notices:
        for argument in [name for name in _FROM_MODEL_KWARGS if name in self.model_kwargs]:
            key = argument.lstrip("_")
            self._adopt(key, self.model_kwargs[argument], f"model_kwargs.{argument}")
            del self.model_kwargs[argument]
        if "peft_type" in self.peft_config:
            self._adopt("peft_type", self.peft_config["peft_type"], "peft_config.peft_type")
            del self.peft_config["peft_type"]
        if self.use_kernels and not self.wants_kernels:
            raise Unsupported("backend.use_kernels=true and backend.model_kwargs.use_kernels differ. Keep one.")
        if self.no_weights and "gguf_file" in self.model_kwargs:
            raise Unsupported("backend.no_weights reads no weights, and model_kwargs.gguf_file names some. Keep one.")
        if self.device_map is not None:
            self.device = device_for(self.device_map, self.device)
        yield from super().resolve()
        if self.torch_compile and all(self.torch_compile_config.get(key) for key in ("mode", "options")):
            raise Unsupported("backend.torch_compile_config holds mode and options, and torch takes one. Keep one.")
        for switch, keys in (
            ("autocast_enabled", ["autocast_dtype"]),
            ("torch_compile", ["torch_compile_target", "torch_compile_config"]),
            ("peft_type", ["peft_config"]),
            ("deepspeed_inference", ["deepspeed_inference_config"]),
        ):
            if not getattr(self, switch):
                yield from self.unused(*keys, because=f"backend.{switch} is not set")

    def _adopt(self, key: str, value: Any, source: str) -> None:
        setattr(self, key, agreed(f"backend.{key}", getattr(self, key), f"backend.{source}", self.read(key, value)))

    def resolve_with(self, experiment: "Experiment") -> Notices:
        yield from super().resolve_with(experiment)
        yield from resolve_map(experiment, self.quantization_config, self.quantization_scheme)
        if isinstance(experiment.quantization, BnbConfig):
            experiment.quantization.adopt_dtype(self.torch_dtype)
        scenario = experiment.scenario
        if isinstance(scenario, InferenceConfig) and (in_call := scenario.generate_kwargs.get("cache_implementation")):
            other_key = "scenario.generate_kwargs.cache_implementation"
            agreed("backend.cache_implementation", self.cache_implementation, other_key, in_call)
        if self.to_bettertransformer:
            self._refuse_with_bettertransformer(experiment)
        if self.splits_model:
            self._check_splitting(experiment)

    def _check_splitting(self, experiment: "Experiment") -> None:
        if self.tp_plan and self.deepspeed_inference:
            raise Unsupported("backend.tp_plan and backend.deepspeed_inference would both split the model. Keep one.")
        key = "backend.tp_plan" if self.tp_plan else "backend.deepspeed_inference"
        clashes = [f"backend.{name}" for name in self.changed(*_CANNOT_BE_SPLIT)]
        if clash := next(iter(clashes), self.quantized_by(experiment)):
            raise Unsupported(f"{key} cannot be combined with {clash}. Remove {key}, or remove {clash}.")
        if self.device == "mps":
            raise Unsupported(f"{key} does not run on backend.device=mps. Use backend.device=cpu.")
        if self.tp_plan and experiment.launcher.world_size < 2:
            raise Unsupported(
                "backend.tp_plan needs several ranks, and with one it would split nothing. "
                "Use launcher=torchrun with launcher.nproc_per_node=2 or more."
            )
        ours, theirs = self.torch_dtype, self.deepspeed_inference_config.get("dtype")
        if self.deepspeed_inference and theirs and ours not in (None, "auto", theirs):
            raise Unsupported(
                f"backend.torch_dtype={ours} and backend.deepspeed_inference_config.dtype={theirs} disagree. Keep one."
            )

    def _refuse_with_bettertransformer(self, experiment: "Experiment") -> None:
        plain, quantized_by = "the fused layers read whole, plain weights", self.quantized_by(experiment)
        given = experiment.asked.get("backend", {}).get("model_kwargs") or {}
        attention = next(
            (f"backend.model_kwargs.{key}" for key in given if "attn" in key), "backend.attn_implementation"
        )
        for is_set, key, why in (
            (
                self.attn_implementation not in (None, "eager"),
                f"{attention}={self.attn_implementation}",
                "it needs eager attention",
            ),
            (self.torch_compile, "backend.torch_compile", "the fused layers' nested tensors cannot be compiled"),
            (self.autocast_enabled, "backend.autocast_enabled", "the fused layers do not run under autocast"),
            (not self.eval_mode, "backend.eval_mode=false", "the fused layers have no dropout"),
            (self.peft_type, "backend.peft_type", plain),
            (quantized_by, quantized_by, plain),
            (self.tp_plan, "backend.tp_plan", plain),
            (self.deepspeed_inference, "backend.deepspeed_inference", plain),
        ):
            if is_set:
                own = "backend.to_bettertransformer"
                raise Unsupported(f"{own} cannot go with {key}: {why}. Remove {own}, or remove {key}.")

"""How the weights are quantized."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from steadybench.config.schema import Group, Notices, Role, option
from steadybench.config.values import at_least, dtype, one_of
from steadybench.core.errors import ConfigError, Unsupported

if TYPE_CHECKING:
    from steadybench.config.experiment import Experiment

BITSANDBYTES = "bitsandbytes"
_RENAMED = {"llm_int8_skip_modules": "skip_modules"}  # transformers' name for it
_FLOATS = dtype("float32", "float16", "bfloat16")


@dataclass(kw_only=True)
class QuantizationConfig(Group):
    prefix: ClassVar[str] = "quantization."
    default_choice: ClassVar[str] = "none"
    backend: ClassVar[str | None] = None  # the backend that it was made for
    device: ClassVar[str | None] = None  # the one device that can, which is then the default

    def resolve_with(self, experiment: "Experiment") -> Notices:
        chosen, offered = type(experiment.backend).name, experiment.backend.quantizations
        if self.backend not in (None, chosen) and not any(name.startswith(type(self).name) for name in offered):
            *others, last = offered or ["none"]
            raise Unsupported(
                f"quantization={self.name} does not run on backend={chosen}. Use backend={self.backend}, or "
                f"quantization={', '.join(others) + ' or ' if others else ''}{last}."
            )
        yield from ()

    def remedy(self) -> str | None:
        """The override to try when the outputs drift far from the original's."""
        return None


@dataclass(kw_only=True)
class NoQuantization(QuantizationConfig):
    """Leaves the weights as the checkpoint has them."""

    _target_: str = "steadybench.config.quantization.NoQuantization"
    name: str = "none"


@dataclass(kw_only=True)
class BnbConfig(QuantizationConfig):
    """bitsandbytes, on CUDA or the CPU. `bnb_8bit`, `bnb_4bit` and `bnb_nf4` are ready choices built on it."""

    backend: ClassVar[str] = "pytorch"

    _target_: str = "steadybench.config.quantization.BnbConfig"
    name: str = "bnb"

    load_in_8bit: bool = option(False, "LLM.int8. Exactly one of this and `load_in_4bit` must be true.")
    load_in_4bit: bool = option(False, "4-bit weights.")
    llm_int8_threshold: float = option(
        6.0, "8-bit only: activations above it are computed in 16 bits. 0 turns that off.", at_least(0)
    )
    bnb_4bit_quant_type: str = option("fp4", "`fp4` or `nf4`.", one_of("fp4", "nf4"))
    bnb_4bit_use_double_quant: bool = option(False, "Quantize the 4-bit scales too.")
    bnb_4bit_compute_dtype: str = option("float16", "`float32`, `float16` or `bfloat16`.", _FLOATS)
    torch_dtype: str | None = option(
        None,
        "The dtype of what stays unquantized: `float16` for 8-bit, the compute dtype for 4-bit. "
        "`backend.torch_dtype` sets it too; two different values are refused.",
        dtype("float32", "float16", "bfloat16", "auto"),
    )
    skip_modules: list[str] | None = option(
        None,
        "Modules that stay unquantized, each by its full path or its last parts (`down_proj`). "
        "A name that matches nothing is refused. The output head always stays unquantized.",
    )
    keep_in_fp32_modules: list[str] | None = option(None, "Like `skip_modules`, and they run in float32.")
    target_dtype: str | None = option(None, "Derived: `int8` or `int4`.", one_of("int8", "int4"), role=Role.INCIDENTAL)

    dtype_is_chosen = False  # by the user, and not by the default

    def resolve(self) -> Notices:
        self.require_one_width(self.prefix)
        target = "int8" if self.load_in_8bit else "int4"
        if self.target_dtype not in (None, target):
            raise Unsupported(f"quantization.target_dtype is derived, and is {target} here. Remove it.")
        self.target_dtype = target
        if self.load_in_4bit:
            yield from self.unused("llm_int8_threshold", because="it is for 8-bit, and this is 4-bit")
        else:
            keys = [key for key in self.key_names() if key.startswith("bnb_4bit_")]
            yield from self.unused(*keys, because="it is for 4-bit, and this is 8-bit")

    def require_one_width(self, prefix: str) -> None:
        """`prefix` is where the user wrote the keys."""
        if self.load_in_8bit == self.load_in_4bit:
            value = str(not self.load_in_8bit).lower()
            raise Unsupported(
                f"Exactly one of {prefix}load_in_8bit and {prefix}load_in_4bit must be true. "
                f"Set {prefix}load_in_8bit={value}, or {prefix}load_in_4bit={value}."
            )

    def adopt_dtype(self, backend_dtype: str | None) -> None:
        """Settle the dtype of what stays unquantized."""
        if backend_dtype and self.torch_dtype and backend_dtype != self.torch_dtype:
            raise Unsupported(
                f"backend.torch_dtype={backend_dtype} and quantization.torch_dtype={self.torch_dtype} both set "
                "the dtype of the unquantized weights. Keep one, or make them equal."
            )
        default = "float16" if self.load_in_8bit else self.bnb_4bit_compute_dtype
        self.dtype_is_chosen = bool(self.torch_dtype or backend_dtype)
        self.torch_dtype = self.torch_dtype or backend_dtype or default


def _method(name: Any) -> str:
    return BITSANDBYTES if str(name).lower() == "bnb" else str(name).lower()


def resolve_map(experiment: "Experiment", settings: dict[str, Any], scheme: str | None) -> Notices:
    """Settles `quant_method` in `backend.quantization_config`. A bitsandbytes map becomes the quantization group."""
    if not (settings or scheme):
        return
    if not isinstance(experiment.quantization, NoQuantization):
        keys = " and ".join(
            ["backend.quantization_scheme"] * bool(scheme) + ["backend.quantization_config"] * bool(settings)
        )
        raise Unsupported(
            f"{keys} and quantization={experiment.quantization.name} both choose the quantization. "
            f"Remove {keys}, or use quantization=none."
        )
    named = settings.get("quant_method")
    if scheme:
        if named and _method(named) != _method(scheme):
            raise Unsupported(
                f"backend.quantization_scheme={scheme} and backend.quantization_config.quant_method={named} differ. "
                "Remove backend.quantization_scheme."
            )
        yield {
            "code": "deprecated",
            "message": "backend.quantization_scheme is deprecated. "
            f"Use backend.quantization_config.quant_method={_method(scheme)}.",
        }
    elif not named and not settings.keys() & {"load_in_4bit", "load_in_8bit"}:
        raise Unsupported(
            "backend.quantization_config names no method. "
            "Add backend.quantization_config.quant_method=torchao, or another that transformers knows."
        )
    settings["quant_method"] = _method(named or scheme or BITSANDBYTES)
    if settings["quant_method"] != BITSANDBYTES:
        return
    values = {_RENAMED.get(key, key): value for key, value in settings.items() if key != "quant_method"}
    try:
        group = experiment.quantization = BnbConfig.of_keys(values)
        group.require_one_width("backend.quantization_config.")
        yield from group.resolve()
    except ConfigError as error:
        raise type(error)(f"backend.quantization_config is read as the quantization group. {error}") from None
    if scheme and "llm_int8_threshold" not in values:
        group.llm_int8_threshold = 0.0

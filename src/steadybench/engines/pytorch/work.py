"""Counts the arithmetic of a call and the weights that it reads, in one more call that is neither timed nor compiled.

A multiplication and its addition are two operations.
"""

import logging
import math
import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from statistics import mean
from typing import TYPE_CHECKING, Any

import torch
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from steadybench.core import samples
from steadybench.core.errors import PointFailure
from steadybench.core.result import Phase, Rank
from steadybench.engines.pytorch import kv, probe
from steadybench.engines.pytorch.base import because
from steadybench.hf.models import census
from steadybench.measure.meters import Unavailable

if TYPE_CHECKING:
    from steadybench.engines.pytorch.module import ModuleEngine

_WORTH_A_PROBE = 0.01  # of the operations; the rotary table alone puts a few into float32
_SHARES = {"forward": "mfu", "train": "mfu", "prefill": "mfu", "decode": "mbu"}
_BEYOND_THE_PROBE = {
    "flops": ("mfu", "as when its kernels beat a plain product or skip masked attention"),
    "bandwidth": ("mbu", "as when part of what a step reads stays in the processor's cache"),
}
# These read as much of their first argument as they return.
_LOOKUPS = ("aten::embedding", "aten::index", "aten::index_select", "aten::gather")
_PLAIN_NAMESPACES = ("aten", "prim", "prims", "profiler", "c10d", "_c10d_functional", "_dtensor", "deepspeed", "fsdp")
_LOOKS_HEAVY = re.compile(r"mm(_|$)|matmul|gem[mv]|(?<!bi)(?<!tri)(?<!sample_)linear|conv(?!ert)|attention|rnn|lstm")


def _rows_by_weight(output: Any, rows: Any, *others: Any) -> int:
    """Any product whose first argument holds the activations, however the weight is packed."""
    result = output[0] if isinstance(output, tuple) else output
    return int(2 * result.numel() * rows.shape[-1])


def _grouped(output: Any, rows: Any, *others: Any) -> int:
    """For the gradients of experts, the sum over the tokens is itself divided among the groups."""
    return _rows_by_weight(output, rows) // (len(output) if output.ndim > rows.ndim else 1)


def _attention(output: Any, query: Any, key: Any, value: Any, *others: Any) -> int:
    """Every query against every key, masked or not, as is usual for MFU."""
    return int(2 * math.prod(query.shape[:-1]) * key.shape[-2] * (query.shape[-1] + value.shape[-1]))


def _attention_backward(output: Any, gradient: Any, *inputs: Any) -> int:
    """Two products for each of the forward pass. The kernel computes the scores again too, which does not count."""
    return 2 * _attention(output, *inputs)


def _fused_encoder_layer(output: Any, rows: Any, width: int, *others: Any) -> int:
    """BetterTransformer's layer. Its rows have lost their padding."""
    lengths = rows._nested_tensor_size()[:, 0].tolist() if rows.is_nested else [rows.shape[1]] * rows.shape[0]
    weights = sum(part.numel() for part in others if getattr(part, "ndim", 0) == 2 and part.is_floating_point())
    return sum(2 * length * weights + 4 * length**2 * width for length in lengths)


_GROUPED = ("aten::_grouped_mm", "transformers::grouped_mm_fallback")
_ATEN_PRODUCTS = ("mv", "dot", "_int_mm", "_weight_int8pack_mm", "_weight_int4pack_mm", "_weight_int4pack_mm_for_cpu")
_BNB_PRODUCTS = ("gemm_4bit", "gemv_4bit", "int8_linear_matmul", "int8_scaled_mm", "int8_mixed_scaled_mm")
_ATTENTIONS = (
    *("flash_attention", "flash_attention_for_cpu", "efficient_attention", "cudnn_attention"),
    *("fused_attention_overrideable", "attention_math_for_mps"),
)
_OWN: dict[str, Callable[..., int]] = {  # each takes the operator's output, and then its arguments
    **dict.fromkeys(_GROUPED, _grouped),
    **{f"aten::{name}": _rows_by_weight for name in _ATEN_PRODUCTS},
    **{f"bitsandbytes::{name}": _rows_by_weight for name in _BNB_PRODUCTS},
    **{f"aten::_scaled_dot_product_{name}": _attention for name in _ATTENTIONS},
    **{f"aten::_scaled_dot_product_{name}_backward": _attention_backward for name in _ATTENTIONS},
    "aten::_transformer_encoder_layer_fwd": _fused_encoder_layer,
}
# These convert whatever they are given. The first is called only where the processor has AVX-512 BF16.
_ON_A_CPU = {
    "bitsandbytes::gemv_4bit": "bfloat16",
    "aten::_weight_int8pack_mm": "float32",
    "aten::_weight_int4pack_mm_for_cpu": "float32",
}


def _dtype(name: str, args: Any) -> str:
    """What an operator's kernel multiplies in. Most take that of the activations, which follow any bias."""
    activations = args[1] if name in ("aten::addmm", "aten::baddbmm") else args[0]
    on_cpu = activations.device.type == "cpu"
    if name.startswith("bitsandbytes::int8_"):
        has_kernel = activations.is_cuda or (on_cpu and torch.backends.cpu.get_cpu_capability() == "AVX512")
        return "int8" if has_kernel else "float32"
    return (on_cpu and _ON_A_CPU.get(name)) or census.dtype_name(activations.dtype)


def _hides_work(full_name: str) -> bool:
    """For an operator with no formula: whether leaving it out could make the count wrong."""
    namespace, _, name = full_name.partition("::")
    return bool(_LOOKS_HEAVY.search(name)) or not (namespace in _PLAIN_NAMESPACES or "quant" in name)


def _storage(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


@dataclass
class Tally:
    flops: Counter[str] = field(default_factory=Counter)  # by the dtype that the kernels multiply in
    read: list[torch.Tensor] = field(default_factory=list)  # parts of the weights


class WorkCounter(TorchDispatchMode):
    """Nothing that goes wrong in counting stops the call, since other ranks may be waiting inside it."""

    def __init__(self, weights: Iterable[torch.Tensor]) -> None:
        super().__init__()
        self._weights = {_storage(weight) for weight in weights}
        self.tally = Tally()
        self.obstacle: str | None = None  # why the count is incomplete

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ for kind in types):
            return NotImplemented  # a sharded or quantized tensor turns it into plain operators, which come here
        kwargs = kwargs or {}
        if torch.is_inference_mode_enabled():  # where linear, matmul and the like arrive whole
            with self:
                if (output := func.decompose(*args, **kwargs)) is not NotImplemented:
                    return output
        output = func(*args, **kwargs)
        try:
            if not func.is_view and self.counts():  # a view neither computes nor reads
                self._count(func, output, args, kwargs)
        except Exception as error:
            self.obstacle = f"the operator {func} could not be counted ({type(error).__name__})"
        return output

    def counts(self) -> bool:
        return True

    def _count(self, operator: Any, output: Any, args: Any, kwargs: dict[str, Any]) -> None:
        name = operator._schema.name
        if own := _OWN.get(name):
            self.tally.flops[_dtype(name, args)] += own(output, *args)
        elif known := flop_registry.get(operator.overloadpacket):
            self.tally.flops[_dtype(name, args)] += int(known(*args, **kwargs, out_val=output))
        elif _hides_work(name):
            self.obstacle = f"the work in the operator {name} is not known"
        for position, value in enumerate((*args, *kwargs.values()) if self._weights else ()):
            for tensor in value if isinstance(value, list) else (value,):
                if not (isinstance(tensor, torch.Tensor) and not tensor.is_nested and tensor.numel()):
                    continue
                if _storage(tensor) not in self._weights:
                    continue
                if position == 0 and name in _LOOKUPS:
                    self.tally.read.append(tensor.as_strided([min(output.numel(), tensor.numel())], [1]))
                elif position == 1 and name in _GROUPED:  # an expert that got no token is not read
                    ends = [0, *(args[2] if len(args) > 2 else kwargs["offs"]).tolist()]
                    self.tally.read += [part for i, part in enumerate(tensor) if ends[i + 1] > ends[i]]
                else:
                    self.tally.read.append(tensor)


class _StepCounter(WorkCounter):
    """Counts the passes of a training step, without the update and without what checkpointing computes again."""

    def __init__(self, batches: int, hooks: ExitStack) -> None:
        super().__init__(())
        self._passes_left, self._open_modules = 2 * batches, 0
        hooks.enter_context(register_module_forward_pre_hook(lambda *_: self._enter(1)))
        hooks.enter_context(register_module_forward_hook(lambda *_: self._enter(-1), always_call=True))

    def _enter(self, modules: int) -> None:
        self._open_modules += modules

    def mark(self) -> None:
        self._passes_left -= 1

    def counts(self) -> bool:
        if self._passes_left % 2:  # a backward pass of its own calls no module and records no graph
            return not (self._open_modules or torch.is_grad_enabled())
        return self._passes_left > 0


def record_work(engine: "ModuleEngine", record: Rank) -> None:
    """Whatever goes wrong here becomes the reason why a metric is unavailable. The point stands."""
    with _withholding(record, "counting the work", "flops", "bandwidth", "mfu", "mbu"):
        reason = _obstacle(record)
        # The count makes a call, and a split model's call needs every rank.
        if not engine.session.ranks.all_agree(reason is None):
            raise Unavailable(reason or "another rank cannot count its work")
        (_count_step if engine.trains else _count)(engine, record)
    engine.session.ranks.start_together()  # no rank computes while another probes
    if "work" in record:
        with _withholding(record, "the probe of this machine's limits", "mfu", "mbu"):
            _add_limits(engine, record)


def _withhold(record: Rank, reason: str, *metrics: str) -> None:
    for name in metrics:
        record["unavailable"].setdefault(f"efficiency.{name}", reason)


@contextmanager
def _withholding(record: Rank, step: str, *metrics: str) -> Iterator[None]:
    try:
        yield
    except Unavailable as reason:
        _withhold(record, str(reason), *metrics)
    except Exception as error:
        if not isinstance(error, PointFailure):
            logging.getLogger(__name__).warning("%s failed", step, exc_info=error)
        _withhold(record, f"{step} failed ({because(error)})", *metrics)


def _obstacle(record: Rank) -> str | None:
    effective = record["effective"]
    if effective.get("attention") not in (None, "eager", "sdpa"):
        return f"the work inside {effective['attention']} cannot be counted"
    if effective.get("deepspeed_kernel_modules") or effective.get("deepspeed_cuda_graph"):
        return "the work inside DeepSpeed's own kernels cannot be counted"
    if effective.get("offloaded_parameters"):
        return "part of the model is offloaded, so a call's time goes into fetching it"
    if "steps" in record["first_call"]:
        return "speculative decoding checks a varying number of tokens in each step, the first one too"
    if record["method"] == "generate" and not record["calls"][0].get("token_times"):
        return "this way of generating does not yield tokens one at a time"
    return None


class _SeenEnough(Exception):
    pass


def _require_products(layer: torch.nn.Module, counter: WorkCounter, hooks: ExitStack) -> None:
    """A quantized layer may call a kernel that PyTorch's dispatcher never sees."""
    before = [0]

    def enter(*_: Any) -> None:
        before[0] = counter.tally.flops.total()

    def leave(_: Any, args: Any, output: Any) -> None:
        if counter.tally.flops.total() == before[0] and getattr(output, "numel", lambda: 1)() and counter.counts():
            counter.obstacle = f"{type(layer).__name__} computes in a kernel of its own, which cannot be looked into"

    if not isinstance(layer, torch.nn.Embedding):
        hooks.enter_context(layer.register_forward_pre_hook(enter))
        hooks.enter_context(layer.register_forward_hook(leave))


def _store(record: Rank, counter: WorkCounter, tallies: dict[str, Tally]) -> dict[str, Phase]:
    if counter.obstacle or not tallies or not all(tally.flops for tally in tallies.values()):
        raise Unavailable(counter.obstacle or "the call runs no matrix product that PyTorch can see")
    phases = {
        name: Phase(flops=tally.flops.total(), weight_bytes=census.distinct_bytes(tally.read), cache_bytes=0)
        for name, tally in tallies.items()
    }
    first = next(iter(tallies.values())).flops
    dtypes = {
        "tf32" if dtype == "float32" and record["effective"]["tf32"] else dtype: flops / first.total()
        for dtype, flops in first.most_common()
        if flops >= _WORTH_A_PROBE * first.total()
    }
    record["work"] = {"phases": phases, "dtype": next(iter(dtypes)), "dtypes": dtypes}
    return phases


def _count_step(engine: "ModuleEngine", record: Rank) -> None:
    batches = record["effective"]["gradient_accumulation_steps"]
    with ExitStack() as hooks:
        counter = _StepCounter(batches, hooks)
        for layer in census.quantized_modules(engine.model):
            _require_products(layer, counter, hooks)
        with torch.compiler.set_stance("force_eager"), counter:
            engine.trainer.step(counter.mark)
    # At the least, each pass reads the weights, and the update reads and writes its state.
    moved = 2 * batches * engine.weight_bytes() + 2 * engine.trainer.state_bytes()
    _store(record, counter, {"train": counter.tally})["train"]["weight_bytes"] = moved


def _count(engine: "ModuleEngine", record: Rank) -> None:
    model, new_tokens = engine.model, record["first_call"].get("new_tokens")
    counter = WorkCounter(census.held_tensors(model))
    steps: list[Tally] = []
    caches: list[Any] = [None]

    def at_token(*_: Any, **__: Any) -> bool:
        """A stopping rule that parts prefill from decoding as the clock does. Fewer tokens would shrink a cache."""
        steps.append(counter.tally)
        counter.tally = Tally()
        if len(steps) == 2:
            raise _SeenEnough
        return False

    def keep_cache(_: Any, args: Any, output: Any) -> None:
        if (cache := kv.cache_in(output)) is not None:
            caches[0] = cache

    with ExitStack() as hooks:
        for layer in census.quantized_modules(model):
            _require_products(layer, counter, hooks)
        for module in model.modules() if new_tokens else ():
            if hasattr(module, "can_generate"):  # a transformers model, which the user's module need not import
                hooks.enter_context(module.register_forward_hook(keep_cache))
        with torch.compiler.set_stance("force_eager"), suppress(_SeenEnough), counter:
            engine.bind()(**{"stopping_criteria": [at_token]} if new_tokens else {})
    tallies = dict(zip(("prefill", "decode"), steps, strict=False)) if new_tokens else {"forward": counter.tally}
    phases = _store(record, counter, tallies)
    if new_tokens:
        with _withholding(record, "reading the cache", "bandwidth", "mbu"):
            if not (step := phases.pop("decode", None)):
                raise Unavailable("one new token takes no decoding step")
            step["cache_bytes"] = _mean_cache_bytes(caches[0], new_tokens - 1)
            phases["decode"] = step


def _mean_cache_bytes(cache: Any, steps: int) -> int:
    """What the mean decoding step reads, from the cache as the first one left it."""
    if not (layers := kv.layers(cache)):
        raise Unavailable("generate ran without a cache, so each step computes the whole sequence again")
    return sum(
        round(mean(layer.bytes_at(layer.tokens + (0 if layer.cross else step)) for step in range(steps)))
        for layer in layers
    )


def _add_limits(engine: "ModuleEngine", record: Rank) -> None:
    session, work = engine.session, record["work"]
    device, *others = engine.devices()
    if others:
        raise Unavailable("the model is spread over several devices, which take turns")
    # Ranks on one CPU share its cores, its caches and its memory.
    sharers = int(os.environ["LOCAL_WORLD_SIZE"]) if session.distributed and device.type == "cpu" else 1
    room = probe.cache_bytes(device)
    for name, phase in work["phases"].items():
        if (phase["weight_bytes"] + phase["cache_bytes"]) * sharers <= room:
            _withhold(record, f"the model fits in the processor's {room / 2**20:.0f} MiB of cache", _SHARES[name])
    if all(f"efficiency.{_SHARES[name]}" in record["unavailable"] for name in work["phases"]):
        return
    machine = probe.Machine(session, device, sharers, record["environment"])
    work["limits"] = machine.limits(work["dtypes"])
    if _beaten(record):  # the probe may have met a slow moment
        work["limits"] = machine.limits(work["dtypes"], again=True)
    for kind in _beaten(record):
        metric, cause = _BEYOND_THE_PROBE[kind]
        _withhold(record, f"this machine's limit is unknown: the model outran two probes, {cause}", metric)


def _beaten(record: Rank) -> list[str]:
    """The limits that some call went beyond."""
    return [kind for kind in _BEYOND_THE_PROBE if any(share > 1 for share in samples.shares([record], kind))]

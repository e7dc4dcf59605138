"""The worker's side of `bench plan`: the bytes of a model and its cache. It reads configs, and never a weight."""

import importlib
import json
import math
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, replace
from functools import lru_cache
from typing import Any, TypeVar

import numpy as np
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.pytorch_utils import Conv1D
from transformers.quantizers.quantizers_utils import should_convert_module

from steadybench.config.experiment import Experiment
from steadybench.config.onnx import OnnxRuntimeConfig
from steadybench.config.pytorch import PyTorchConfig
from steadybench.config.quantization import BnbConfig, NoQuantization
from steadybench.config.scenario import NEW_TOKENS, InferenceConfig
from steadybench.engines.pytorch import kv
from steadybench.engines.pytorch.base import because, device_name, placed
from steadybench.engines.pytorch.compile import GROWING_CACHES
from steadybench.engines.pytorch.engine import PyTorchEngine
from steadybench.engines.pytorch.module import matching
from steadybench.engines.pytorch.quantizers import Bnb
from steadybench.hf.models import internals
from steadybench.hf.subject import TransformersSubject
from steadybench.hf.tasks import text
from steadybench.hf.tasks.inputs import InputMaker, Inputs
from steadybench.hf.tasks.text import text_part
from steadybench.measure.engine import Workload
from steadybench.measure.meters import Unavailable
from steadybench.measure.session import Session

_BLOCK, _BLOCK_OF_SCALES = 64, 256  # bitsandbytes' numbers for each scale
_SPLIT = re.compile("colwise|rowwise")
_ONE_TOKEN: Inputs = {"input_ids": np.zeros((1, 1), dtype=np.int64)}
_TEXT_SIDES: dict[str, Any] = {"text.prompt": "decoder", "text.source_and_target": "encoder"}
T = TypeVar("T")
_outline = lru_cache(maxsize=1)(PyTorchEngine.outline)  # only the last model's, so that the worker stays small


def _packed_bytes(layer: Any, spec: BnbConfig, repacks: bool) -> int:
    """A layer's weight with its quantization state, as bitsandbytes holds them after the first call."""
    outputs, inputs = layer.weight.shape[:: -1 if isinstance(layer, Conv1D) else 1]
    numbers: int = outputs * inputs
    if spec.load_in_8bit:
        return numbers + 4 * int(outputs)
    scales = math.ceil(numbers / _BLOCK)
    packed = math.ceil(numbers / 2) + 4 * 16  # with the table of its 16 values
    if repacks and not (outputs % 32 or inputs % 64):
        return packed + 2 * scales  # in bfloat16, with any double quantization undone
    if spec.bnb_4bit_use_double_quant:
        return packed + scales + 4 * math.ceil(scales / _BLOCK_OF_SCALES) + 4 * 256
    return packed + 4 * scales


def _is_split(name: str, plan: dict[str, Any]) -> bool:
    general = re.sub(r"\.\d+\.", ".*.", name)
    return any(_SPLIT.search(str(plan.get(key))) for key in (general, general.rpartition(".")[0]))


class _NoValues(TorchDispatchMode):
    """A tensor on `meta` has no values. Code that asks for one, to choose a mask or a rotary table, gets zero."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten._local_scalar_dense.default and args[0].is_meta:
            return torch.zeros((), dtype=args[0].dtype, device="cpu").item()
        return func(*args, **kwargs or {})


def _traced(model: Any, dtype: torch.dtype, arrays: Inputs) -> list[kv.Layer]:
    """Runs an outline once, to see what it caches. It changes the outline's dtype. Raises Unavailable."""
    inputs = placed({name: torch.from_numpy(array) for name, array in arrays.items()}, "meta", dtype)
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = torch.zeros(1, 1, dtype=torch.long, device="meta")
    internals.batch_experts(model)
    try:
        with torch.no_grad(), _NoValues():
            output = model.to(dtype).eval()(**inputs, use_cache=True)
    except Exception as error:
        raise Unavailable(f"the model cannot be run without its weights ({because(error)})") from error
    return kv.layers(kv.cache_in(output))


class Memo:
    """Remembers answers, and failures as Unavailable, by a JSON key."""

    def __init__(self) -> None:
        self._answers: dict[str, tuple[Any, str | None]] = {}

    def get(self, key: Any, work: Callable[[], T]) -> T:
        name = json.dumps(key, sort_keys=True, default=str)
        if name not in self._answers:
            try:
                self._answers[name] = work(), None
            except Exception as error:
                self._answers[name] = None, because(error)
        answer: T = self._answers[name][0]
        if reason := self._answers[name][1]:
            raise Unavailable(reason)
        return answer


class Sizes:
    """The figures of one point. What it learns of its model stays in `models`, for that model's other points."""

    def __init__(self, session: Session, device: str, models: Memo) -> None:
        self._session, self._device, self._quantization = session, device, session.experiment.quantization
        spec = session.experiment.backend
        if isinstance(spec, OnnxRuntimeConfig) and spec.onnx_file:
            raise Unavailable("it is a ready ONNX file, which has no config of its own to read")
        # Another engine runs a float32 copy of the plain model.
        self.options = spec if isinstance(spec, PyTorchConfig) else PyTorchConfig(torch_dtype="float32")
        memo = self._memo = models.get(
            [asdict(session.experiment.model), spec.model_kwargs, spec.task, spec.adapter], Memo
        )
        self._subject = memo.get("subject", lambda: TransformersSubject(session))
        self._first = memo.get("engine", self._engine)  # that of the model's first point
        self.source, self.task = self._first.source, self._first.task
        self.config = memo.get("config", lambda: self.source.task_config)
        self.parameters = memo.get("parameters", lambda: sum(it.numel() for it in _outline(self._first).parameters()))
        arguments = self.options.deepspeed_inference_config if self.options.deepspeed_inference else {}
        owner = self._quantization if isinstance(self._quantization, BnbConfig) else self.options
        asked = arguments.get("dtype") or owner.torch_dtype
        found = (self.config.dtype or self.source.config.dtype) if asked in (None, "auto") else asked
        self.knows_dtype = found is not None  # otherwise only the weights themselves could tell
        self._dtype: torch.dtype = getattr(torch, found) if isinstance(found, str) else found or torch.float32

    def _engine(self) -> PyTorchEngine:
        return PyTorchEngine(self._session, self._subject, Workload())

    def _shards(self) -> int:
        ranks = self._session.experiment.launcher.world_size
        if self.options.deepspeed_inference and ranks > 1:
            raise Unavailable("DeepSpeed decides how to split the model as it loads it")
        return ranks if self.options.tp_plan else 1

    def weight_bytes(self) -> int:
        """Of one rank. Tied weights count once."""
        quantization, method = self._quantization, self.options.quantization_config.get("quant_method")
        if internals.stored_method(self.source.config):
            if size := self._memo.get("stored", self.source.stored_bytes):
                return size
            raise Unavailable("the checkpoint is quantized, and its weight files are not at hand")
        if not isinstance(quantization, BnbConfig | NoQuantization):
            raise Unavailable(f"quantization={quantization.name} chooses its layers as it runs")
        if method and not isinstance(quantization, BnbConfig):
            raise Unavailable(f"there is no estimate for quantization by {method}")
        key = ["weights", asdict(quantization), self._dtype, self._device, self._shards(), self.options.eval_mode]
        return self._memo.get(key, self._weigh)

    def _weigh(self) -> int:
        model, dtype, shards = _outline(self._first), self._dtype, self._shards()
        replaced = self._quantized(model, self._quantization) if isinstance(self._quantization, BnbConfig) else {}
        wide = internals.kept_in_float32(model, dtype)
        plan = model.tp_plan if shards > 1 else {}
        shared: dict[int, int] = {}
        for name, weight in model.named_parameters(remove_duplicate=False):
            if name not in replaced:
                width = 4 if any(re.search(pattern.replace("*", ".*"), name) for pattern in wide) else dtype.itemsize
                size = weight.numel() * (width if weight.is_floating_point() else weight.element_size())
                shared[id(weight)] = size // (shards if plan and _is_split(name, plan) else 1)
        return sum(replaced.values()) + sum(shared.values()) + sum(int(buffer.nbytes) for buffer in model.buffers())

    def _quantized(self, model: Any, spec: BnbConfig) -> dict[str, int]:
        """The bytes of the parameters that quantizing replaces, by name."""
        loader: dict[str, Any] = {}
        Bnb(self._engine()).prepare(loader)
        skipped = loader["quantization_config"].llm_int8_skip_modules
        can_repack = importlib.import_module("bitsandbytes.functional").has_avx512bf16()
        repacks = self._device == "cpu" and self.options.eval_mode and can_repack
        sizes = {
            f"{path}.weight": _packed_bytes(layer, spec, repacks)
            for path, layer in model.named_modules()
            if (type(layer) is nn.Linear or isinstance(layer, Conv1D)) and should_convert_module(path, skipped)
        }
        for path in matching(spec.keep_in_fp32_modules, model, "quantization.keep_in_fp32_modules"):
            sizes |= {name: 4 * weight.numel() for name, weight in model.get_submodule(path).named_parameters(path)}
        return sizes

    def cache_bytes(self) -> int:
        """Of one rank, at the end of a call."""
        scenario, spec = self._session.experiment.scenario, self._session.experiment.backend
        if not (self.task.generates and isinstance(spec, PyTorchConfig)):
            return 0
        if not isinstance(scenario, InferenceConfig):
            raise Unavailable("the data decides how long the inputs are")
        new_tokens = 0 if scenario.method == "forward" else scenario.new_tokens or NEW_TOKENS
        defaults = {"use_cache": getattr(text_part(self.config, "decoder"), "use_cache", True)}
        if new_tokens:
            settings = defaults | self.source.generation_settings | {"num_beams": 1} | scenario.generate_kwargs
        else:
            settings = defaults | scenario.forward_kwargs
        kind = spec.cache_implementation or settings.get("cache_implementation") if new_tokens else None
        if settings["use_cache"] is False:
            return 0
        if kind == "quantized":
            raise Unavailable("the cache is quantized")
        layers, prompt, source = self._prompt(scenario, new_tokens)
        tokens = prompt + max(0, new_tokens - 1)  # the last token is never fed back

        def held(layer: kv.Layer) -> int:
            """Between steps, a growing window holds one token less than it attends to."""
            if layer.cross:
                return source
            return min(tokens, layer.window - 1) if layer.window and kind in GROWING_CACHES else tokens

        total = sum(layer.bytes_at(held(layer)) for layer in layers)
        rows = max(settings.get("num_beams") or 1, settings.get("num_return_sequences") or 1)
        return int(scenario.input_shapes.batch_size * rows * total // self._shards())

    def _prompt(self, scenario: InferenceConfig, new_tokens: int) -> tuple[list[kv.Layer], int, int]:
        """The cache's layers for one row, the tokens that the decoder starts from, and those that it attends across."""
        shapes, dtype = replace(scenario.input_shapes, batch_size=1, padding=0.0), self._dtype
        maker = InputMaker(self._session, self.source, shapes, new_tokens)

        def traced(key: Any, inputs: Inputs) -> list[kv.Layer]:
            return self._memo.get(["cache", dtype, key], lambda: _traced(_outline(self._first), dtype, inputs))

        if side := _TEXT_SIDES.get(self.task.inputs):  # lengths alone, so that no tokenizer is read
            length = text.fit(maker, "sequence_length", side, text.SHORT, new_tokens if side == "decoder" else 0)
            if side == "decoder":
                return traced(None, _ONE_TOKEN), length, 0
            return traced(None, _ONE_TOKEN), 1 if new_tokens else shapes.decoder_sequence_length or length, length

        def from_inputs() -> tuple[list[kv.Layer], int, int]:
            inputs = maker.make()
            if getattr(self.config, "image_token_id", None) is not None and "input_ids" in inputs:
                with suppress(Unavailable):  # the images' tokens are among those, but some models insist on an image
                    return traced(None, _ONE_TOKEN), inputs["input_ids"].shape[1], 0
            layers = traced(key, inputs)
            own, across = (max((x.tokens for x in layers if x.cross == cross), default=0) for cross in (False, True))
            return layers, inputs["decoder_input_ids"].shape[1] if "decoder_input_ids" in inputs else own, across

        key = [asdict(shapes), bool(new_tokens), self.options.processor, self.options.processor_kwargs]
        return self._memo.get(["prompt", dtype, key], from_inputs)


def estimate(session: Session, asked: dict[str, Any]) -> dict[str, Any]:
    """Job: the figures of the point that `asked` describes. One that is unknown has its reason under `unknown`."""
    session.kept = session.kept or Memo()
    experiment = Experiment.from_dict(asked)
    device = device_name(experiment).partition(":")[0]
    try:
        sizes = Sizes(Session(experiment, cleanup=session.cleanup), device, session.kept)
    except Exception as error:
        return {"device": device, "unknown": dict.fromkeys(("parameters", "weights", "cache"), because(error))}
    answer: dict[str, Any] = {"device": device, "parameters": sizes.parameters, "unknown": {}, "caveats": []}
    answer["cache_on_host"] = str(sizes.options.cache_implementation).startswith("offloaded")
    if not (sizes.knows_dtype or experiment.model.random_because(experiment)):
        answer["caveats"].append("The model's config names no dtype, so float32 is assumed. Set backend.torch_dtype.")
    if stored := internals.stored_format(sizes.source.config):
        answer["quantization"] = stored
        answer["caveats"].append(
            f"The checkpoint is quantized already, with {stored}. Its weights are its files' size."
        )
    if sizes.options.peft_type or (sizes.source.adapter and not experiment.backend.merge_adapter):
        answer["caveats"].append("The figures leave out what the adapter adds.")
    for name, figure in (("weights", sizes.weight_bytes), ("cache", sizes.cache_bytes)):
        try:
            answer[name] = figure()
        except Exception as error:
            answer["unknown"][name] = because(error)
    return answer

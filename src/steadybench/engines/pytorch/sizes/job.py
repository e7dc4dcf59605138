"""The worker's side of the estimates of `bench plan`. It reads configs, and never a weight."""

import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, replace
from typing import Any, TypeVar

import numpy as np
import torch

from steadybench.config.custom import CustomConfig
from steadybench.config.experiment import Experiment
from steadybench.config.onnx import OnnxRuntimeConfig
from steadybench.config.pytorch import PyTorchConfig
from steadybench.config.quantization import BnbConfig, NoQuantization
from steadybench.config.scenario import NEW_TOKENS, InferenceConfig
from steadybench.engines.pytorch.compile import GROWING_CACHES
from steadybench.engines.pytorch.devices import device_name
from steadybench.engines.pytorch.engine import PyTorchEngine
from steadybench.engines.pytorch.outline import outline
from steadybench.engines.pytorch.sizes import kv, weights
from steadybench.engines.pytorch.sizes.unknown import Unknown, because
from steadybench.hf.models import internals
from steadybench.hf.subject import TransformersSubject
from steadybench.hf.tasks import text
from steadybench.hf.tasks.inputs import InputMaker, Inputs
from steadybench.hf.tasks.text import text_part
from steadybench.measure.engine import Workload
from steadybench.measure.session import Session

T = TypeVar("T")
_ONE_TOKEN: Inputs = {"input_ids": np.zeros((1, 1), dtype=np.int64)}
_TEXT_SIDES: dict[str, Any] = {"text.prompt": "decoder", "text.source_and_target": "encoder"}


class Memo:
    """Remembers answers, and failures as Unknown, by a JSON key."""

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
            raise Unknown(reason)
        return answer


def _options(session: Session) -> PyTorchConfig:
    """Another engine runs a float32 copy of the plain model."""
    spec = session.experiment.backend
    return spec if isinstance(spec, PyTorchConfig) else PyTorchConfig(torch_dtype="float32")


def _shards(session: Session) -> int:
    spec, ranks = _options(session), session.experiment.launcher.world_size
    if spec.deepspeed_inference and ranks > 1:
        raise Unknown("DeepSpeed decides how to split the model as it loads it")
    return ranks if spec.tp_plan else 1


class Shape:
    """One model, shared by the points that measure it. It keeps figures and not outlines, to stay small."""

    def __init__(self, session: Session) -> None:
        self._subject = TransformersSubject(session)
        self.source, self.task = self._subject.source, self._subject.task
        self.config = self.source.task_config
        self._memo = Memo()
        self.outline: Any = None  # the owner drops it when another model's turn comes

    def _engine(self, session: Session, device: str = "cpu") -> PyTorchEngine:
        return PyTorchEngine(replace(session, device=device), self._subject, Workload())

    def _model(self, session: Session) -> Any:
        self.outline = self.outline or outline(self._engine(session))
        return self.outline

    def parameters(self, session: Session) -> int:
        return self._memo.get("parameters", lambda: sum(part.numel() for part in self._model(session).parameters()))

    def dtype(self, session: Session) -> torch.dtype | None:
        """None where only the weights themselves could tell."""
        spec, quantization = _options(session), session.experiment.quantization
        engine = spec.deepspeed_inference_config if spec.deepspeed_inference else {}
        asked = engine.get("dtype") or (quantization if isinstance(quantization, BnbConfig) else spec).torch_dtype
        found = (self.config.dtype or self.source.config.dtype) if asked in (None, "auto") else asked
        dtype: torch.dtype | None = getattr(torch, found) if isinstance(found, str) else found
        return dtype

    def weight_bytes(self, session: Session, dtype: torch.dtype, device: str) -> int:
        spec, quantization = _options(session), session.experiment.quantization
        if internals.stored_method(self.source.config):
            raise Unknown("the checkpoint is quantized already")
        if not isinstance(quantization, BnbConfig | NoQuantization):
            raise Unknown(f"quantization={quantization.name} chooses its layers as it runs")
        method = spec.quantization_config.get("quant_method")
        if method and not isinstance(quantization, BnbConfig):
            raise Unknown(f"there is no estimate for quantization by {method}")
        parts, engine = _shards(session), self._engine(session, device)
        return self._memo.get(
            ["weights", asdict(quantization), dtype, device, parts, spec.eval_mode],
            lambda: weights.weight_bytes(self._model(session), engine, dtype, parts),
        )

    def cache_bytes(self, session: Session, dtype: torch.dtype) -> int:
        """Of one rank, at the end of a call."""
        scenario, spec = session.experiment.scenario, session.experiment.backend
        if not (self.task.generates and isinstance(spec, PyTorchConfig)):
            return 0
        if not isinstance(scenario, InferenceConfig):
            raise Unknown("the data decides how long the inputs are")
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
            raise Unknown("the cache is quantized")
        layers, prompt, source = self._prompt(session, scenario, dtype, new_tokens)
        tokens = prompt + max(0, new_tokens - 1)  # the last token is never fed back

        def held(layer: kv.Layer) -> int:
            """Between steps, a growing window holds one token less than it attends to."""
            if layer.cross:
                return source
            return min(tokens, layer.window - 1) if layer.window and kind in GROWING_CACHES else tokens

        total = sum(layer.bytes_at(held(layer)) for layer in layers)
        rows = max(settings.get("num_beams") or 1, settings.get("num_return_sequences") or 1)
        return int(scenario.input_shapes.batch_size * rows * total // _shards(session))

    def _prompt(
        self, session: Session, scenario: InferenceConfig, dtype: torch.dtype, new_tokens: int
    ) -> tuple[list[kv.Layer], int, int]:
        """The cache's layers for one row, the tokens that the decoder starts from, and those that it attends across."""
        shapes = replace(scenario.input_shapes, batch_size=1, padding=0.0)
        maker = InputMaker(session, self.source, shapes, new_tokens)

        def traced(key: Any, inputs: Inputs) -> list[kv.Layer]:
            return self._memo.get(["cache", dtype, key], lambda: kv.traced(self._model(session), dtype, inputs))

        if side := _TEXT_SIDES.get(self.task.inputs):  # lengths alone, so that no tokenizer is read
            length = text.fit(maker, "sequence_length", side, text.SHORT, new_tokens if side == "decoder" else 0)
            if side == "decoder":
                return traced(None, _ONE_TOKEN), length, 0
            return traced(None, _ONE_TOKEN), 1 if new_tokens else shapes.decoder_sequence_length or length, length

        def from_inputs() -> tuple[list[kv.Layer], int, int]:
            inputs = maker.make()
            if getattr(self.config, "image_token_id", None) is not None and "input_ids" in inputs:
                with suppress(Unknown):  # the images' tokens are among those, but some models insist on an image
                    return traced(None, _ONE_TOKEN), inputs["input_ids"].shape[1], 0
            layers = traced(key, inputs)
            own, across = (max((x.tokens for x in layers if x.cross == cross), default=0) for cross in (False, True))
            return layers, inputs["decoder_input_ids"].shape[1] if "decoder_input_ids" in inputs else own, across

        spec = session.experiment.backend
        key = [asdict(shapes), bool(new_tokens), spec.processor, spec.processor_kwargs]
        return self._memo.get(["prompt", dtype, key], from_inputs)


class _Shapes:
    def __init__(self) -> None:
        self._memo = Memo()
        self._last: Shape | None = None

    def of(self, session: Session) -> Shape:
        model, backend = session.experiment.model, session.experiment.backend
        if isinstance(model, CustomConfig):
            raise Unknown("your own code has no config to read, and must run to be weighed")
        if isinstance(backend, OnnxRuntimeConfig) and backend.onnx_file:
            raise Unknown("it is a ready ONNX file, which has no config of its own to read")
        shape = self._memo.get([asdict(model), backend.model_kwargs, backend.task], lambda: Shape(session))
        if self._last and self._last is not shape:
            self._last.outline = None
        self._last = shape
        return shape


def estimate(session: Session, asked: dict[str, Any]) -> dict[str, Any]:
    """Job: the figures of the point that `asked` describes. One that is unknown has its reason under `unknown`."""
    session.kept = session.kept or _Shapes()
    experiment = Experiment.from_dict(asked)
    point = Session(experiment, cleanup=session.cleanup)
    device = device_name(experiment).partition(":")[0]
    try:
        shape = session.kept.of(point)
        parameters = shape.parameters(point)
    except Exception as error:
        return {"device": device, "unknown": dict.fromkeys(("parameters", "weights", "cache"), because(error))}
    answer: dict[str, Any] = {"device": device, "parameters": parameters, "unknown": {}, "caveats": []}
    answer["cache_on_host"] = str(_options(point).cache_implementation).startswith("offloaded")
    dtype = shape.dtype(point)
    if dtype is None and not experiment.model.random_because(experiment):
        answer["caveats"].append("The model's config names no dtype, so float32 is assumed. Set backend.torch_dtype.")
    if _options(point).peft_type:
        answer["caveats"].append("The figures leave out what the adapter adds.")
    figures: dict[str, Callable[[], int]] = {
        "weights": lambda: shape.weight_bytes(point, dtype or torch.float32, device),
        "cache": lambda: shape.cache_bytes(point, dtype or torch.float32),
    }
    for name, figure in figures.items():
        try:
            answer[name] = figure()
        except Exception as error:
            answer["unknown"][name] = because(error)
    return answer

"""One model as `bench plan` sees it, shared by all the points that measure it."""

import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, replace
from typing import Any, TypeVar

import numpy as np
import torch

from steadybench.config.pytorch import PyTorchConfig
from steadybench.config.quantization import BnbConfig, NoQuantization
from steadybench.config.scenario import NEW_TOKENS, InferenceConfig
from steadybench.engines.pytorch.compile import GROWING_CACHES
from steadybench.engines.pytorch.engine import PyTorchEngine
from steadybench.engines.pytorch.outline import outline
from steadybench.engines.pytorch.sizes import kv, trace, weights
from steadybench.engines.pytorch.sizes.unknown import Unknown, because
from steadybench.hf.subject import TransformersSubject
from steadybench.hf.tasks import text
from steadybench.hf.tasks.context import text_part
from steadybench.hf.tasks.inputs import InputMaker, Inputs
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


def shards(session: Session) -> int:
    experiment = session.experiment
    if getattr(experiment.backend, "deepspeed_inference", False) and experiment.launcher.world_size > 1:
        raise Unknown("DeepSpeed decides how to split the model as it loads it")
    return experiment.launcher.world_size if getattr(experiment.backend, "tp_plan", None) else 1


class Shape:
    """It keeps figures and not outlines, so that a sweep over many models stays small."""

    def __init__(self, session: Session) -> None:
        self._subject = TransformersSubject(session)
        self.source, self.task = self._subject.source, self._subject.task
        self._class = self.source.model_class(self.task.auto_class)
        self.config = self.source.config_for(self._class)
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
        spec = session.experiment.backend
        if not isinstance(spec, PyTorchConfig):
            return torch.float32
        engine = spec.deepspeed_inference_config if spec.deepspeed_inference else {}
        asked = engine.get("dtype") or getattr(session.experiment.quantization, "torch_dtype", None) or spec.torch_dtype
        found = (self.config.dtype or self.source.config.dtype) if asked in (None, "auto") else asked
        dtype: torch.dtype | None = getattr(torch, found) if isinstance(found, str) else found
        return dtype

    def weight_bytes(self, session: Session, dtype: torch.dtype, device: str) -> int:
        spec, quantization = session.experiment.backend, session.experiment.quantization
        if getattr(self.source.config, "quantization_config", None):
            raise Unknown("the checkpoint is quantized already")
        if not isinstance(quantization, BnbConfig | NoQuantization):
            raise Unknown(f"quantization={quantization.name} chooses its layers as it runs")
        method = getattr(spec, "quantization_config", {}).get("quant_method")
        if method and not isinstance(quantization, BnbConfig):
            raise Unknown(f"there is no estimate for quantization by {method}")
        parts, engine = shards(session), self._engine(session, device)
        return self._memo.get(
            ["weights", asdict(quantization), dtype, device, parts, getattr(spec, "eval_mode", True)],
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
        return int(scenario.input_shapes.batch_size * rows * total // shards(session))

    def _prompt(
        self, session: Session, scenario: InferenceConfig, dtype: torch.dtype, new_tokens: int
    ) -> tuple[list[kv.Layer], int, int]:
        """The cache's layers for one row, the tokens that the decoder starts from, and those that it attends across."""
        shapes = replace(scenario.input_shapes, batch_size=1, padding=0.0)
        maker = InputMaker(session, self.source, shapes, new_tokens)

        def traced(key: Any, inputs: Inputs) -> list[kv.Layer]:
            return self._memo.get(
                ["cache", dtype, key], lambda: trace.cache_layers(self._model(session), dtype, inputs)
            )

        if side := _TEXT_SIDES.get(self.task.inputs):  # lengths alone, so that no tokenizer is read
            maker.config = self.config
            length = text.fit(maker, "sequence_length", side, text.SHORT, new_tokens if side == "decoder" else 0)
            if side == "decoder":
                return traced(None, _ONE_TOKEN), length, 0
            return traced(None, _ONE_TOKEN), 1 if new_tokens else shapes.decoder_sequence_length or length, length

        def from_inputs() -> tuple[list[kv.Layer], int, int]:
            inputs = maker.make(self.task)
            if getattr(self.config, "image_token_id", None) is not None and "input_ids" in inputs:
                with suppress(Unknown):  # the images' tokens are among those, but some models insist on an image
                    return traced(None, _ONE_TOKEN), inputs["input_ids"].shape[1], 0
            layers = traced(key, inputs)
            own, across = (max((x.tokens for x in layers if x.cross == cross), default=0) for cross in (False, True))
            return layers, inputs["decoder_input_ids"].shape[1] if "decoder_input_ids" in inputs else own, across

        spec = session.experiment.backend
        key = [asdict(shapes), bool(new_tokens), spec.processor, spec.processor_kwargs]
        return self._memo.get(["prompt", dtype, key], from_inputs)

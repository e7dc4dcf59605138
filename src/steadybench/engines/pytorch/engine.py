"""Runs a transformers model in PyTorch."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map_only
from transformers import GenerationMixin, PreTrainedModel

from steadybench.engines.pytorch.adapters import Adapters
from steadybench.engines.pytorch.base import MpsClock, placed
from steadybench.engines.pytorch.bettertransformer import BetterTransformer
from steadybench.engines.pytorch.compile import Compile
from steadybench.engines.pytorch.decoding import Decoding
from steadybench.engines.pytorch.generation import Cache, Generation, Watch
from steadybench.engines.pytorch.loading import Attention, DeviceMap, HubKernels, LowMemory
from steadybench.engines.pytorch.module import ModuleEngine, floats_in
from steadybench.engines.pytorch.parallel import DeepSpeed, TensorParallel
from steadybench.engines.pytorch.precision import Autocast, Dtype, EvalMode, Tf32
from steadybench.engines.pytorch.quantizers import Bnb, QuantMethod
from steadybench.engines.pytorch.speculation import Speculation
from steadybench.engines.pytorch.training.trainable import Trainable
from steadybench.engines.pytorch.training.trainer import Trainer
from steadybench.hf.models import census, internals
from steadybench.hf.subject import TransformersSubject
from steadybench.measure.engine import Arrays, Tokens, Workload
from steadybench.measure.session import Session

# BLIP and its kin encode the image, and then hand over to the generate of the part with one of these names.
_TEXT_PARTS = ("text_decoder", "language_model", "text_model")


class PyTorchEngine(ModuleEngine):
    interruptible = True
    steps = (
        # How the model is loaded.
        *(Dtype, DeviceMap, LowMemory, Attention, Bnb, QuantMethod, TensorParallel),
        # What is done to the loaded model. Adapters wrap quantized layers, and the mode must reach theirs too.
        *(Cache, Decoding, Speculation, Adapters, HubKernels, EvalMode, BetterTransformer, DeepSpeed),
        # How it is called. Compilation is last, so that it sees the final layers.
        *(Tf32, Autocast, Compile),
        *(Trainable, Trainer),
    )

    def __init__(self, session: Session, subject: TransformersSubject, workload: Workload) -> None:
        super().__init__(session, subject, workload)
        self.source, self.draft_source, self.task = subject.source, subject.draft, subject.task
        self.model_class = self.source.task_class
        self.watch = Watch()
        self.draft: Any = None  # the model that proposes tokens

    def outline(self, attention: str | None = None) -> Any:
        """The model's modules without their weights, for checking options before anything is loaded."""
        config = copy.deepcopy(self.source.task_config)
        if attention:
            internals.choose_attention(config, attention)
        with torch.device("meta"):
            return self.model_class(config)

    @property
    def stepping(self) -> Any:
        """The module whose `forward` gives the outputs. Under generate it runs for each token, by its own settings."""
        if self.workload.method != "generate" or type(self.base).generate is GenerationMixin.generate:
            return self.base
        parts = (getattr(self.base, name, None) for name in _TEXT_PARTS)
        return next((part for part in parts if isinstance(part, GenerationMixin)), self.base)

    @property
    def called_by_generate(self) -> list[Any]:
        """That module, and the encoders that generate calls by themselves before the first token."""
        base, decoder = self.base, self.stepping
        parts = [decoder]
        if decoder is not base:
            parts += [part for part in base.children() if isinstance(part, PreTrainedModel)]
        if decoder.config.is_encoder_decoder:
            parts.append(decoder.get_encoder())
        elif decoder is base and "pixel_values" in self.workload.inputs:
            parts.append(base.get_encoder(modality="image"))
        return list(dict.fromkeys(parts))

    def prepare(self) -> None:
        super().prepare()
        self.source.fetch()

    def _instantiate(self, **loader: Any) -> Any:
        return self.source.instantiate(self.model_class, **loader)

    def bind(self) -> Callable[..., Any]:
        function = self.model.generate if self.workload.method == "generate" else self.model
        return self._bound(function, self.workload.inputs, self.workload.kwargs)

    def bind_batch(self, inputs: Arrays) -> Callable[..., Any]:
        return self._bound(self.model, inputs, self.workload.kwargs)

    def generate(self, mark: Callable[[], None]) -> Callable[[], Any]:
        if self.device.type == "mps" and all(notice["code"] != "waits_at_tokens" for notice in self.session.warnings):
            self.session.warn("waits_at_tokens", MpsClock.CAVEAT)
        self._generation = Generation(self.bind(), mark, self.workload, self.source.config, self.watch)
        return self._generation

    def count(self, output: Any) -> Tokens:
        return self._generation.count(output)

    def weight_bytes(self) -> int:
        return super().weight_bytes() + (0 if self.draft is None else census.weight_bytes(self.draft))

    def predict(self, inputs: Arrays) -> Arrays:
        outputs = self._bound(self.model, inputs, {})()
        return {
            name: value.float().cpu().numpy()
            for name, value in outputs.items()
            if isinstance(value, torch.Tensor) and value.is_floating_point()
        }

    def _bound(self, function: Callable[..., Any], arrays: Arrays, kwargs: dict[str, Any]) -> Callable[..., Any]:
        tensors = tree_map_only(np.ndarray, torch.from_numpy, arrays)
        return self._wrapped(partial(function, **placed(tensors, self.devices()[0], self.base.dtype) | kwargs))

    def _last_call(self) -> Any:
        """generate returns only token numbers, so the output is caught on its way."""
        outputs: list[Any] = []
        one_token = {"max_new_tokens": 1, "min_new_tokens": 1} if self.workload.method == "generate" else {}

        def keep(_: Any, args: Any, output: Any) -> None:  # a copy, since Whisper then masks its logits in place
            outputs.extend(tensor.clone() for tensor in floats_in(output)[:1])

        with self.stepping.register_forward_hook(keep):
            outputs.append(self.bind()(**one_token))
        return outputs

    def effective(self) -> dict[str, Any]:
        left_out = {"sharded_modules": 0, "bettertransformer": False, "deepspeed": False}  # unless their steps ran
        return {"random_weights": self.source.random_weights} | left_out | super().effective()

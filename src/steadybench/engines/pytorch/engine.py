"""Runs a transformers model in PyTorch."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from steadybench.engines.pytorch.clocks import MpsClock
from steadybench.engines.pytorch.generation import Generation
from steadybench.engines.pytorch.module import ModuleEngine, floats_in
from steadybench.engines.pytorch.parts import called_by_generate, stepping
from steadybench.engines.pytorch.steps import STEPS
from steadybench.hf.subject import TransformersSubject
from steadybench.measure.engine import Arrays, Tokens, Workload
from steadybench.measure.session import Session


class PyTorchEngine(ModuleEngine):
    steps = STEPS

    def __init__(self, session: Session, subject: TransformersSubject, workload: Workload) -> None:
        super().__init__(session, subject, workload)
        self.source, self.task = subject.source, subject.task
        self.model_class = self.source.task_class

    @property
    def stepping(self) -> Any:
        return stepping(self.base, self.workload)

    @property
    def called_by_generate(self) -> list[Any]:
        return called_by_generate(self.base, self.workload)

    def prepare(self) -> None:
        super().prepare()
        self.source.fetch()

    def _instantiate(self, **loader: Any) -> Any:
        return self.source.instantiate(self.model_class, **loader)

    def bind(self) -> Callable[..., Any]:
        function = self.model.generate if self.workload.method == "generate" else self.model
        return self._bound(function, self.workload.inputs, self.workload.kwargs)

    def generate(self, mark: Callable[[], None]) -> Callable[[], Any]:
        if self.device.type == "mps":
            self.session.warn("waits_at_tokens", MpsClock.CAVEAT)
        self._generation = Generation(self.bind(), mark, self.workload, self.source.config)
        return self._generation

    def count(self, output: Any) -> Tokens:
        return self._generation.count(output)

    def predict(self, inputs: Arrays) -> Arrays:
        outputs = self._bound(self.model, inputs, {})()
        return {
            name: value.float().cpu().numpy()
            for name, value in outputs.items()
            if isinstance(value, torch.Tensor) and value.is_floating_point()
        }

    def _bound(self, function: Callable[..., Any], arrays: Arrays, kwargs: dict[str, Any]) -> Callable[..., Any]:
        device = self.devices()[0]
        inputs = {}
        for name, array in arrays.items():
            tensor = torch.from_numpy(array)
            inputs[name] = tensor.to(device, self.base.dtype if tensor.is_floating_point() else None)
        return self._wrapped(partial(function, **inputs | kwargs))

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
        return {"random_weights": self.source.random_weights} | super().effective()

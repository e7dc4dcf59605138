"""The worker's side of the estimates of `bench plan`. It reads configs, and never a weight."""

from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import torch

from steadybench.config.experiment import Experiment
from steadybench.engines.pytorch.devices import device_name
from steadybench.engines.pytorch.sizes.shape import Memo, Shape
from steadybench.engines.pytorch.sizes.unknown import Unknown, because
from steadybench.measure.session import Session


class _Shapes:
    def __init__(self) -> None:
        self._memo = Memo()
        self._last: Shape | None = None

    def of(self, session: Session) -> Shape:
        model, backend = session.experiment.model, session.experiment.backend
        if getattr(backend, "onnx_file", None):
            raise Unknown("it is a ready ONNX file, which has no config of its own to read")
        shape = self._memo.get([asdict(model), backend.model_kwargs, backend.task], lambda: Shape(session))
        if self._last and self._last is not shape:
            self._last.outline = None
        self._last = shape
        return shape


def estimate(session: Session, asked: dict[str, Any]) -> dict[str, Any]:
    """Job: the figures of the point that `asked` describes. One that is unknown has its reason under `unknown`."""
    session.scenario = session.scenario or _Shapes()
    experiment = Experiment.from_dict(asked)
    point = Session(experiment, cleanup=session.cleanup)
    device = device_name(experiment).partition(":")[0]
    try:
        shape = session.scenario.of(point)
        parameters = shape.parameters(point)
    except Exception as error:
        return {"device": device, "unknown": dict.fromkeys(("parameters", "weights", "cache"), because(error))}
    answer: dict[str, Any] = {"device": device, "parameters": parameters, "unknown": {}, "caveats": []}
    dtype = shape.dtype(point)
    if dtype is None and not experiment.model.random_because(experiment):
        answer["caveats"].append("The model's config names no dtype, so float32 is assumed. Set backend.torch_dtype.")
    if getattr(experiment.backend, "peft_type", None):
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

"""A timm checkpoint. transformers wraps timm's own module, so every option and engine takes it as any other."""

from functools import cached_property
from importlib.util import find_spec
from typing import Any

import torch
import transformers

from steadybench.config.libraries import runs_as_shipped
from steadybench.config.pytorch import PyTorchConfig
from steadybench.config.schema import locate
from steadybench.core.errors import Unsupported, missing_package
from steadybench.hf.models.pretrained import Pretrained
from steadybench.measure.session import Session


def _insists(config: Any) -> bool:
    """Whether it refuses the usual size of image. Some that state a fixed size take any."""
    try:
        with torch.device("meta"):
            transformers.TimmWrapperModel(config).eval()(torch.empty(1, config.num_channels, 224, 224))
    except Exception as error:
        return isinstance(error, AssertionError)  # as timm checks sizes; any other is for want of weights
    return False


class Timm(Pretrained):
    """As shipped it has its classifier and its own size of image. Otherwise it is the backbone alone."""

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._as_shipped = runs_as_shipped(session.experiment, "timm")
        if self._as_shipped:
            self.library = "timm"

    @cached_property
    def config(self) -> Any:
        self._require_timm()
        backend = self.session.experiment.backend
        if self._as_shipped and isinstance(backend, PyTorchConfig) and backend.attn_implementation:
            raise Unsupported("backend.attn_implementation does not reach a timm model's layers. Remove it.")
        config, saved = super().config, self._settings["pretrained_cfg"]
        config.num_channels, *size = saved.get("input_size", (3, 224, 224))
        if self._as_shipped or (saved.get("fixed_input_size") and _insists(config)):
            config.image_size = size
        if self._as_shipped and config.num_labels:
            config.architectures = ["TimmWrapperForImageClassification"]
        return config

    def _require_timm(self) -> None:
        if not find_spec("timm"):
            raise missing_package(f"The model {self.name}", "timm", "timm")
        try:
            locate("timm.create_model")
        except (ImportError, RuntimeError) as error:
            raise Unsupported(
                f"timm does not import ({error}). It needs the torchvision that was built for this torch: install the "
                "two together, or point launcher.python at an environment that has them."
            ) from error

    def own_processor(self) -> Any:
        """timm's transform for evaluation."""
        return transformers.TimmWrapperImageProcessor(self.config.pretrained_cfg)

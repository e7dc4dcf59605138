"""A backend as another package would write it. Only commands import it, so that it is no choice in other tests."""

from dataclasses import dataclass
from typing import ClassVar

from steadybench.config.backend import BackendConfig
from steadybench.config.schema import option


@dataclass(kw_only=True)
class NapConfig(BackendConfig):
    implementation: ClassVar[str] = "support.plugin_runtime.Nap"
    distribution: ClassVar[str] = "numpy"

    _target_: str = "support.plugin_backend.NapConfig"
    name: str = "nap"
    seed: int = 1

    seconds: float = option(0.0, "How long a call takes.")

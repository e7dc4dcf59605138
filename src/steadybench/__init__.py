"""Benchmarks of PyTorch and transformers models. The names in `__all__` are the whole public API."""

from typing import TYPE_CHECKING, Any

from steadybench.core.errors import ConfigError, SteadybenchError, StoreError
from steadybench.core.result import Result
from steadybench.core.version import __version__

if TYPE_CHECKING:
    from steadybench.api import load, records, run, sweep

__all__ = ["ConfigError", "Result", "SteadybenchError", "StoreError", "__version__", "load", "records", "run", "sweep"]


def __getattr__(name: str) -> Any:
    # Workers import this package too, perhaps in an environment that has no Hydra.
    if name in __all__:
        from steadybench import api

        return getattr(api, name)
    raise AttributeError(f"module 'steadybench' has no attribute {name!r}")

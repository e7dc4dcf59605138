"""Benchmarks and regression gates for models. The names in `__all__` are the whole public API."""

import importlib
from typing import TYPE_CHECKING, Any

from steadybench.core import errors
from steadybench.core.errors import ConfigError, SteadybenchError, StoreError, Unsupported
from steadybench.core.version import __version__

if TYPE_CHECKING:
    from steadybench.api import Tuning, Verdict, compare, gate, load, records, run, sweep, tune
    from steadybench.config.backend import BackendConfig
    from steadybench.config.schema import option
    from steadybench.core.result import Result
    from steadybench.measure.engine import Engine, Workload

__all__ = [
    "BackendConfig",
    "ConfigError",
    "Engine",
    "Result",
    "SteadybenchError",
    "StoreError",
    "Tuning",
    "Unsupported",
    "Verdict",
    "Workload",
    "__version__",
    "compare",
    "gate",
    "load",
    "option",
    "records",
    "run",
    "sweep",
    "tune",
]
# Each is imported on first use. Workers import this package too, perhaps in an environment that has no Hydra.
_HOMES = {"BackendConfig": "config.backend", "option": "config.schema", "Result": "core.result"}
_HOMES |= dict.fromkeys(("Engine", "Workload"), "measure.engine")


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'steadybench' has no attribute {name!r}")
    errors.require_posix()
    return getattr(importlib.import_module(f"steadybench.{_HOMES.get(name, 'api')}"), name)


def __dir__() -> list[str]:
    return __all__

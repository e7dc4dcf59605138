"""The shape of one PyTorch option, and the checks that several share."""

import importlib
import inspect
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any

from steadybench.core.errors import Unsupported, missing_package, suggest

if TYPE_CHECKING:
    from steadybench.engines.pytorch.engine import PyTorchEngine


def require(module: str, needed_by: str, package: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise missing_package(needed_by, package) from None


def refuse_unknown(key: str, given: Iterable[str], known: list[str], owner: str = "") -> None:
    for name in given:
        if name not in known:
            raise Unsupported(f"Unknown key {key}.{name}{owner and f' for {owner}'}. {suggest(name, known, 'keys')}")


def arguments_of(cls: Any) -> list[str]:
    parameters = inspect.signature(cls).parameters.values()
    return [item.name for item in parameters if item.kind not in (item.VAR_KEYWORD, item.VAR_POSITIONAL)]


class Step:
    """Each hook does nothing until a subclass needs it. The engine runs each hook over its steps, in order."""

    key: str = ""  # the option to name when a library refuses it

    def __init__(self, engine: Any) -> None:
        # The steps of the user's own module get its engine, and use only what the two share.
        self.engine: PyTorchEngine = engine
        self.config = self.engine.config
        self.session = self.engine.session

    def prepare(self, loader: dict[str, Any]) -> None:
        """Before the load clock starts: refuse, import, and add arguments for `from_pretrained`."""

    def loading(self) -> AbstractContextManager[Any]:
        """Held around `from_pretrained`."""
        return nullcontext()

    def apply(self, model: Any) -> Any:
        """Inside the load clock: change the model, and return what is to be called."""
        return model

    def wrap(self, call: Callable[..., Any]) -> Callable[..., Any]:
        """For what belongs inside every call, and so inside its time."""
        return call

    def calling(self) -> AbstractContextManager[Any]:
        return nullcontext()

    def watching(self) -> AbstractContextManager[Any]:
        return nullcontext()

    def probing(self) -> AbstractContextManager[Any]:
        """Held around one last call, neither timed nor compiled, so that `effective` can tell what a call does."""
        return nullcontext()

    def effective(self, model: Any) -> dict[str, Any]:
        """After the last call: what this option came to, read from the model. Warns if it is not what was asked."""
        return {}

    def timings(self) -> dict[str, float]:
        return {}

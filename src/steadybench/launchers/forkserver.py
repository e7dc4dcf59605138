"""A process that has done the imports and nothing else, so that a fresh worker costs a fork.

It never runs a tensor operation, since OpenMP's threads do not survive a fork, and never starts CUDA.
"""

import gc
import importlib
import os
import signal
import socket
import sys
import time
import traceback
from collections.abc import Sequence
from contextlib import suppress

from steadybench.channel import Channel
from steadybench.launchers import keeper
from steadybench.launchers.interpreter import Interpreter

_IMPORTS = (
    "steadybench.runtime.scenarios.inference",
    "steadybench.runtime.backends.pytorch.backend",
    "transformers.modeling_utils",
    "transformers.modeling_layers",
    "transformers.generation.utils",
    "transformers.models.auto.modeling_auto",
    "transformers.models.auto.tokenization_auto",
)
_START_SECONDS = 600


class ServerGone(Exception):
    """The server has died, or was never safe to fork."""


class ForkServer:
    """The parent's end."""

    def __init__(self, interpreter: Interpreter) -> None:
        ours, theirs = socket.socketpair()
        self._control = Channel(ours)
        # What goes wrong in the imports is told by the spawned worker that takes the server's place.
        with theirs, open(os.devnull, "wb") as nowhere:
            self._process = interpreter.start(f"{__name__}.serve", [theirs.fileno()], nowhere.fileno())

    @property
    def pid(self) -> int:
        return self._process.pid

    def wait_until_ready(self) -> None:
        try:
            self._control.receive(time.monotonic() + _START_SECONDS)
        except (EOFError, TimeoutError):
            raise ServerGone from None

    def fork(self, descriptors: Sequence[int]) -> None:
        """Start a keeper and its worker on a channel, a lifeline and a log."""
        try:
            socket.send_fds(self._control.socket, [b"f"], descriptors)
            self._control.receive(time.monotonic() + 60)
        except (OSError, EOFError):
            raise ServerGone from None

    def close(self) -> None:
        self._control.close()
        self._process.kill()
        self._process.wait()


def serve(control_fd: int) -> None:
    keeper.die_with_parent()
    control = Channel(socket.socket(fileno=control_fd))
    _import_libraries()
    if not _cuda_survives_fork():
        os._exit(1)
    gc.freeze()  # or a worker's first collection would copy every page of the server
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with suppress(EOFError, OSError):
        control.send("ready")
        while descriptors := socket.recv_fds(control.socket, 1, 3)[1]:
            if os.fork() == 0:
                control.close()
                _become_keeper(*descriptors)
            for descriptor in descriptors:
                os.close(descriptor)
            control.send("forked")
    os._exit(0)


def _import_libraries() -> None:
    # Libraries ask at import whether there is a GPU. This makes torch ask the driver's monitor, not CUDA itself.
    variable = "PYTORCH_NVML_BASED_CUDA_CHECK"
    was_set = variable in os.environ
    os.environ.setdefault(variable, "1")
    gc.disable()  # imports make no garbage, and scanning for it takes a fifth of their time
    for name in _IMPORTS:
        importlib.import_module(name)
    gc.enable()
    if not was_set:
        del os.environ[variable]


def _cuda_survives_fork() -> bool:
    """Tried in a child, because an import that started CUDA leaves no other reliable trace."""
    torch = sys.modules["torch"]
    if not torch.version.cuda or torch.cuda.device_count() == 0:
        return True
    pid = os.fork()
    if pid == 0:
        try:
            torch.cuda.init()
            os._exit(0)
        finally:
            os._exit(1)
    return os.waitpid(pid, 0)[1] == 0


def _become_keeper(channel_fd: int, lifeline_fd: int, log_fd: int) -> None:
    try:
        os.setsid()
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        os.dup2(log_fd, 1)
        os.dup2(log_fd, 2)
        os.close(log_fd)
        keeper.keep(channel_fd, lifeline_fd)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)

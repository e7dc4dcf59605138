"""A process that has done the imports and nothing else, so that a fresh worker costs a fork.

It never runs a tensor operation, since OpenMP's threads do not survive a fork, and never starts CUDA.
Libraries that only some points need go into a branch, a fork of the server that is a server itself. In the
server proper they would add to the memory of every later point.
"""

import importlib
import os
import signal
import socket
import subprocess
import sys
import time
import traceback
from collections.abc import Sequence
from contextlib import suppress
from typing import NoReturn, Self

from steadybench.launchers import keeper
from steadybench.launchers.channel import Channel
from steadybench.launchers.interpreter import Interpreter
from steadybench.measure.session import importing
from steadybench.system import environment

_START_SECONDS = 600
_WORKER, _BRANCH = b"w", b"b"


class ServerGone(Exception):
    """The server has died, or was never safe to fork."""


class ForkServer:
    """The parent's end."""

    def __init__(self, control: socket.socket, process: subprocess.Popen[bytes] | None = None) -> None:
        self._control = Channel(control)
        self._process = process
        self._branches: dict[tuple[str, ...], ForkServer] = {}
        self._unsafe: set[tuple[str, ...]] = set()

    @classmethod
    def start(cls, interpreter: Interpreter) -> Self:
        ours, theirs = socket.socketpair()
        # What goes wrong in the imports is told by the spawned worker that takes the server's place.
        with theirs, open(os.devnull, "wb") as nowhere:
            return cls(ours, interpreter.start(f"{__name__}.serve", [theirs.fileno()], nowhere.fileno()))

    def wait_until_ready(self, imports: Sequence[str]) -> None:
        try:
            self._control.send(imports)
            self._control.receive(time.monotonic() + _START_SECONDS)
        except (EOFError, TimeoutError):
            raise ServerGone from None

    def fork(self, descriptors: Sequence[int], kind: bytes = _WORKER) -> None:
        """Start a keeper and its worker on a channel, a lifeline and a log."""
        try:
            socket.send_fds(self._control.socket, [kind], descriptors)
            self._control.receive(time.monotonic() + 60)
        except (OSError, EOFError):
            raise ServerGone from None

    def with_imports(self, imports: tuple[str, ...]) -> "ForkServer":
        """A branch that has these too. Where they make forking unsafe, each worker imports them for itself."""
        if not imports or imports in self._unsafe:
            return self
        if imports not in self._branches:
            ours, theirs = socket.socketpair()
            branch = self._branches[imports] = ForkServer(ours)
            with theirs:
                self.fork([theirs.fileno()], _BRANCH)
            try:
                branch.wait_until_ready(imports)
            except ServerGone:
                self._unsafe.add(imports)
                return self
        return self._branches[imports]

    def close(self) -> None:
        for branch in self._branches.values():
            branch.close()
        self._control.close()
        if self._process:
            self._process.kill()
            self._process.wait()


def serve(control_fd: int) -> NoReturn:
    keeper.die_with_parent()
    control = Channel(socket.socket(fileno=control_fd))
    with suppress(EOFError, OSError):
        _import_libraries(control.receive())
        if _cuda_survives_fork():
            signal.signal(signal.SIGCHLD, signal.SIG_IGN)
            control.send("ready")
            while _fork_once(control):
                control.send("forked")
    os._exit(0)


def _fork_once(control: Channel) -> bool:
    kind, descriptors, _, _ = socket.recv_fds(control.socket, 1, 3)
    if descriptors and os.fork() == 0:
        try:
            control.close()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            if kind == _BRANCH:
                serve(*descriptors)
            _become_keeper(*descriptors)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)
    for descriptor in descriptors:
        os.close(descriptor)
    return bool(descriptors)


def _import_libraries(names: Sequence[str]) -> None:
    # Libraries ask at import whether there is a GPU. This makes torch ask the driver's monitor, not CUDA itself.
    variable = "PYTORCH_NVML_BASED_CUDA_CHECK"
    was_set = variable in os.environ
    os.environ.setdefault(variable, "1")
    with importing():  # which also keeps a worker's first collection from copying every page of the server
        for name in names:
            importlib.import_module(name)
        environment.library_versions()  # kept for the workers, whose libraries are the ones imported here
    if not was_set:
        del os.environ[variable]


def _cuda_survives_fork() -> bool:
    """Tried in a child, because an import that started CUDA leaves no other reliable trace."""
    torch = sys.modules.get("torch")
    if not torch or not torch.version.cuda or torch.cuda.device_count() == 0:
        return True
    pid = os.fork()
    if pid == 0:
        try:
            torch.cuda.init()
            os._exit(0)
        finally:
            os._exit(1)
    return os.waitpid(pid, 0)[1] == 0 and not torch.cuda.is_initialized()


def _become_keeper(channel_fd: int, lifeline_fd: int, log_fd: int) -> NoReturn:
    os.setsid()
    os.dup2(log_fd, 1)
    os.dup2(log_fd, 2)
    os.close(log_fd)
    keeper.keep(channel_fd, lifeline_fd)

"""A process that has done the imports and nothing else, so that a fresh worker costs a fork.

It never runs a tensor operation, since OpenMP's threads do not survive a fork, and never starts CUDA.
Libraries that only some points need go into a branch, a fork of the server that is a server itself. In the
server proper they would add to the memory of every later point.
"""

import importlib
import os
import signal
import socket
import sys
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from typing import NoReturn

from steadybench.config.schema import locate
from steadybench.core import swap
from steadybench.launchers import keeper
from steadybench.launchers.channel import Channel
from steadybench.launchers.interpreter import Interpreter
from steadybench.launchers.redirect import Checkout, redirect, top_modules
from steadybench.measure.session import Progress, importing
from steadybench.system import cpu, environment

_START_SECONDS = 600
_MOST_SERVERS = 3  # each holds the imported libraries, a few hundred MiB


class ServerGone(Exception):
    """The server has died, or was never safe to fork."""


class ForkServer:
    """The parent's end of a new interpreter, or of another server's branch."""

    def __init__(self, origin: "Interpreter | ForkServer", imports: Sequence[str] = ()) -> None:
        ours, theirs = socket.socketpair()
        self._control = Channel(ours)
        self._branches: dict[tuple[str, ...], ForkServer] = {(): self}  # by what more they have imported
        # What goes wrong in the imports is told by the worker that then makes them for itself.
        with theirs, open(os.devnull, "wb") as nowhere:
            self._process = origin.start(f"{__name__}.serve", [theirs.fileno()], nowhere.fileno())
        checkout = None
        if isinstance(origin, Interpreter):
            imports, checkout = ("steadybench.scenarios.inference", *origin.libraries), origin.checkout
        self._control.send([imports, checkout and asdict(checkout)])

    def wait_until_ready(self) -> None:
        try:
            self.loaded: dict[str, str] = self._control.receive(time.monotonic() + _START_SECONDS)
        except (EOFError, TimeoutError):
            raise ServerGone from None

    def start(self, entry: str, descriptors: Sequence[int], output: int) -> None:
        """As `Interpreter.start`, in a fork."""
        try:
            socket.send_fds(self._control.socket, [entry.encode()], [output, *descriptors])
            self._control.receive(time.monotonic() + 60)
        except (OSError, EOFError):
            raise ServerGone from None

    def with_imports(self, imports: tuple[str, ...]) -> "ForkServer":
        """A branch that has these too. Where they make forking unsafe, each worker imports them for itself."""
        if imports not in self._branches:
            self._branches[imports] = ForkServer(self, imports)
            try:
                self._branches[imports].wait_until_ready()
            except ServerGone:
                self._branches[imports].close()
                self._branches[imports] = self
        return self._branches[imports]

    def close(self) -> None:
        for branch in self._branches.values():
            branch._control.close()
        if self._process:
            self._process.kill()
            self._process.wait()


_ahead: dict[Interpreter, ForkServer] = {}


def head_start(overrides: Sequence[str]) -> None:
    """Let the usual server import on another core, while this process imports Hydra and composes the points.

    It is a guess, and serves only a point whose `Interpreter` proves equal.
    """
    if sys.platform == "linux" and len(cpu.allowed_cores()) > 1:
        usual = Interpreter.usual(overrides)
        _ahead[usual] = ForkServer(usual)


def end_head_start() -> None:
    """A server that nobody took must not import beside a measurement, nor outlive the command."""
    while _ahead:
        _ahead.popitem()[1].close()


class ForkServers:
    """Those of one command."""

    def __init__(self) -> None:
        self._live: dict[Interpreter, ForkServer] = {}  # the least recently used first
        self._unsafe: set[Interpreter] = set()

    def fork(
        self,
        interpreter: Interpreter,
        imports: tuple[str, ...],
        checkout: Checkout | None,
        report: Callable[[Progress], None],
        start: Callable[[ForkServer], None],
    ) -> bool:
        """Call `start` with a server that has these imports. False if none could serve.

        All commits share one, unless the code under test is among what it imports.
        """
        for _ in range(2):  # a server that has died is replaced
            try:
                ready = self._server(interpreter, report).with_imports(imports)
                if checkout and checkout.replaces(ready.loaded):
                    interpreter = replace(interpreter, checkout=checkout)
                    ready = self._server(interpreter, report).with_imports(imports)
                start(ready)
                return True
            except ServerGone:
                if server := self._live.pop(interpreter, None):
                    server.close()
        return False

    def _server(self, interpreter: Interpreter, report: Callable[[Progress], None]) -> ForkServer:
        if interpreter in self._unsafe:
            raise ServerGone
        if interpreter in self._live:
            self._live[interpreter] = self._live.pop(interpreter)
            return self._live[interpreter]
        if len(self._live) >= _MOST_SERVERS:
            self._live.pop(next(iter(self._live))).close()
        server = _ahead.pop(interpreter) if interpreter in _ahead else ForkServer(interpreter)
        self._live[interpreter] = server
        end_head_start()
        report(Progress("importing libraries"))
        try:
            server.wait_until_ready()
        except ServerGone:
            self._unsafe.add(interpreter)
            raise
        return server

    def close(self) -> None:
        while self._live:
            self._live.popitem()[1].close()


def serve(control_fd: int) -> NoReturn:
    keeper.die_with_parent()
    control = Channel(socket.socket(fileno=control_fd))
    with suppress(EOFError, OSError):
        imports, checkout = control.receive()
        if checkout:
            redirect(Checkout.from_dict(checkout))
        _import_libraries(imports)
        if _cuda_survives_fork():
            signal.signal(signal.SIGCHLD, signal.SIG_IGN)
            control.send(top_modules())
            while _fork_once(control):
                control.send("forked")
    os._exit(0)


def _fork_once(control: Channel) -> bool:
    entry, descriptors, _, _ = socket.recv_fds(control.socket, 256, 3)
    if descriptors and os.fork() == 0:
        try:
            control.close()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            os.setsid()
            output, *handed = descriptors
            os.dup2(output, 1)
            os.dup2(output, 2)
            os.close(output)
            locate(entry.decode())(*handed)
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
    # `importing` also keeps a worker's first collection from copying every page of the server.
    with swap.items(os.environ, {variable: os.environ.get(variable, "1")}), importing():
        for name in names:
            importlib.import_module(name)
        environment.library_versions()  # kept for the workers, whose libraries are the ones imported here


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

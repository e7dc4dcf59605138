"""Runs each trial in a fresh process, spawned or forked from a server."""

import sys
from functools import partial
from pathlib import Path
from typing import NamedTuple

from steadybench.config.experiment import Experiment
from steadybench.config.launcher import ProcessConfig
from steadybench.launchers.base import Launcher, Report
from steadybench.launchers.forkserver import ForkServer, ServerGone
from steadybench.launchers.interpreter import Interpreter
from steadybench.launchers.process_worker import ProcessWorker
from steadybench.measure.session import Progress

_MOST_SERVERS = 3  # each holds the imported libraries, a few hundred MiB


class _Kind(NamedTuple):
    """Points of one kind share a server."""

    interpreter: Interpreter
    libraries: tuple[str, ...]


class ProcessLauncher(Launcher):
    def __init__(self, many: bool) -> None:
        super().__init__(many)
        self._servers: dict[_Kind, ForkServer] = {}  # the least recently used first
        self._unsafe: set[_Kind] = set()

    def start(self, experiment: Experiment, log: Path, report: Report, measured: bool = True) -> ProcessWorker:
        start_aside = partial(self.start, experiment, log, report, measured=False)
        config = experiment.launcher
        assert isinstance(config, ProcessConfig)
        interpreter = Interpreter.of(experiment)
        kind = _Kind(interpreter, experiment.model.libraries)
        by_choice = config.start_method == "auto" and self.many and sys.platform == "linux"
        if by_choice or config.start_method == "forkserver":
            for _ in range(2):  # a server that has died is replaced
                try:
                    server = self._server(kind, report).with_imports(experiment.backend.imports(experiment))
                    return ProcessWorker(experiment, log, report, interpreter, server, start_aside, measured)
                except ServerGone:
                    self._retire(kind)
        if measured:  # a second worker's start belongs to the step that asked for it
            report(Progress("importing libraries"))
        return ProcessWorker(experiment, log, report, interpreter, None, start_aside, measured)

    def _server(self, kind: _Kind, report: Report) -> ForkServer:
        if kind in self._unsafe:
            raise ServerGone
        if kind in self._servers:
            self._servers[kind] = self._servers.pop(kind)
            return self._servers[kind]
        if len(self._servers) >= _MOST_SERVERS:
            self._retire(next(iter(self._servers)))
        server = self._servers[kind] = ForkServer.start(kind.interpreter)
        report(Progress("importing libraries"))
        try:
            server.wait_until_ready(("steadybench.scenarios.inference", *kind.libraries))
        except ServerGone:
            self._unsafe.add(kind)
            raise
        return server

    def _retire(self, kind: _Kind) -> None:
        if server := self._servers.pop(kind, None):
            server.close()

    def close(self) -> None:
        for kind in list(self._servers):
            self._retire(kind)

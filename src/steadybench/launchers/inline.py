"""Runs a point in the calling process, where a debugger can reach it."""

import json
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import chdir, contextmanager, nullcontext, redirect_stderr
from pathlib import Path
from typing import Any

from steadybench.config.experiment import Experiment
from steadybench.config.schema import locate
from steadybench.core import swap
from steadybench.core.errors import PointFailure
from steadybench.launchers import worker
from steadybench.launchers.base import Launchers, Report, Worker
from steadybench.launchers.interpreter import device_variables
from steadybench.launchers.log import Log
from steadybench.measure.session import Session


class InlineWorker(Worker):
    start_method = "inline"

    def __init__(self, launchers: Launchers, experiment: Experiment, log: Path, report: Report) -> None:
        self._log = Log(log.absolute())
        self._folder = log.parent.absolute() if experiment.chdir else None
        self.session = Session(experiment, report, owns_process=False)
        torch, chooses_devices = sys.modules.get("torch"), experiment.backend.device_ids is not None
        if chooses_devices and torch and torch.cuda.is_initialized():
            raise PointFailure(
                "backend.device_ids cannot take effect in a process that has started CUDA. Use launcher=process.",
                "unsupported",
            )
        self.session.cleanup.enter_context(swap.items(os.environ, experiment.launcher.env))
        if chooses_devices:
            self.session.cleanup.enter_context(swap.items(os.environ, device_variables(experiment.backend, os.environ)))

    @contextmanager
    def _chatter_to_log(self) -> Iterator[None]:
        """Standard output stays as it is, because a debugger talks there."""

        def move_handlers(old: Any, new: Any) -> None:
            for name in ("transformers", "huggingface_hub"):
                for handler in logging.getLogger(name).handlers:
                    if isinstance(handler, logging.StreamHandler) and handler.stream is old:
                        handler.setStream(new)

        move_handlers(sys.stderr, self._log)
        try:
            with redirect_stderr(self._log):
                yield
        finally:
            move_handlers(self._log, sys.stderr)

    def ask(self, job: str, **arguments: Any) -> list[Any]:
        with self._chatter_to_log(), chdir(self._folder) if self._folder else nullcontext():
            try:
                return [json.loads(json.dumps(locate(job)(self.session, **arguments)))]
            except Exception as error:
                raise worker.failure_from(error, self.session) from error

    def close(self, gently: bool) -> None:
        self.session.cleanup.close()
        self._log.drain()

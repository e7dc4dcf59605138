"""What every scenario does: find the model, its task and its device, load it, and record what ran."""

import gc
import random
from abc import ABC, abstractmethod
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from steadybench.config.schema import locate
from steadybench.core.errors import Unsupported
from steadybench.core.result import Call, CpuUse, Rank
from steadybench.engines.pytorch.devices import choose_device, set_threads
from steadybench.hf.data import fingerprint
from steadybench.hf.models.source import Source
from steadybench.hf.tasks.registry import Task, choose_task
from steadybench.measure import memory, ranks
from steadybench.measure.clocks import clock_for
from steadybench.measure.engine import Engine, Workload
from steadybench.measure.session import Progress, Session, Stage
from steadybench.system import environment


class Scenario(ABC):
    first_call: Call
    _shapes: dict[str, Any]
    _processor: str | None

    def __init__(self, session: Session) -> None:
        self.session = session
        self.warmup: list[float] = []
        self.steady: bool | None = None
        self.calls: list[Call] = []
        self.cpu: CpuUse | None = None

    @abstractmethod
    def run(self) -> Rank:
        """A whole trial."""

    @abstractmethod
    def _workload(self, source: Source, task: Task) -> Workload:
        """Sets `_shapes` and `_processor` too. No weights have been fetched yet."""

    def _prepare(self) -> None:
        session, spec = self.session, self.session.experiment.backend
        self._environment = environment.describe()
        version = environment.installed_version(spec.distribution)
        if spec.version not in (None, version, (version or "").partition("+")[0]):
            raise Unsupported(
                f"backend.version={spec.version}, but {spec.distribution} {version} is installed. Remove the key, "
                "or point launcher.python at an environment that has that version."
            )
        device = choose_device(session)
        set_threads(session)
        self.ranks = ranks.join(session, device)
        session.report(Progress("reading the model", stage=Stage.READING))
        source: Source = locate(session.experiment.model.implementation)(session)
        model_type = source.config.model_type
        if spec.model_type not in (None, model_type):
            raise Unsupported(f"backend.model_type={spec.model_type}, but the model is a {model_type}. Remove the key.")
        task = choose_task(source, spec.task)
        if data_files := fingerprint.of_experiment(session):
            self._environment["data_files"] = data_files
        workload = self._workload(source, task)
        self.engine: Engine = locate(spec.implementation)(session, source, task, workload, device)
        self.engine.prepare()
        self._environment["model_files"] = source.fingerprint()
        self._resolved = {
            "task": task.name,
            "processor": self._processor,
            "library": "transformers",
            "model_type": model_type,
            "version": version,
            "device": spec.device or device.type,
        }

    def reseed(self) -> None:
        for seed in (random.seed, np.random.seed, torch.manual_seed):  # transformers' set_seed would import peft
            seed(self.session.experiment.backend.seed)

    def _load(self) -> None:
        self.session.report(Progress("loading", stage=Stage.LOADING))
        self.reseed()
        if self.session.owns_process:
            # What the imports made is never garbage. Scanning it would put pauses of 100 ms and more into calls.
            gc.freeze()
        else:
            if self.engine.device.type == "cuda":
                torch.cuda.reset_peak_memory_stats(self.engine.device)
            with suppress(memory.Unavailable):
                memory.reset_resident_peak()
        self.ranks.start_together()
        self._load_seconds, _ = clock_for([self.engine.device]).time(self.engine.load)
        self.session.cleanup.enter_context(self.engine.calling())

    def _record(self, sizes: dict[str, list[int]], unavailable: dict[str, str]) -> Rank:
        method = self.engine.workload.method
        timings = self.engine.timings()
        effective: dict[str, Any] = self.engine.effective() | {
            "world_size": self.ranks.world_size,
            "task": self.engine.task.name,
            "method": method,
            "input_shapes": self._shapes,
        }
        return Rank(
            rank=self.ranks.rank,
            method=method,
            batch_size=self._shapes["batch_size"],
            load=self._load_seconds,
            first_call=self.first_call,
            warmup=self.warmup,
            steady=self.steady,
            calls=self.calls,
            cpu=self.cpu,
            memory=sizes,
            unavailable=unavailable,
            timings=timings,
            resolved=self._resolved,
            effective=effective,
            environment=self._environment,
            warnings=self.session.warnings,
        )

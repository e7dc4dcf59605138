"""The inference scenario: load, first call, warm-up, timed calls, then memory."""

import gc
import random
import re
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from steadybench.config.scenario import NEW_TOKENS, InferenceConfig
from steadybench.config.schema import locate
from steadybench.errors import Unsupported
from steadybench.result import Call, CpuUse, Rank
from steadybench.runtime import memory, ranks
from steadybench.runtime.backends.base import Backend, Workload
from steadybench.runtime.clocks import clock_for
from steadybench.runtime.devices import choose_device, set_threads
from steadybench.runtime.efficiency.record import record_work
from steadybench.runtime.measure import Loop
from steadybench.runtime.models.pretrained import Pretrained
from steadybench.runtime.profile import record_profile
from steadybench.runtime.scenarios.arguments import check_forward_kwargs
from steadybench.runtime.scenarios.generation import TimedGeneration, generate_kwargs
from steadybench.runtime.tasks.inputs import InputMaker
from steadybench.runtime.tasks.registry import Task, choose_task
from steadybench.session import Progress, Session
from steadybench.system import environment
from steadybench.system.cpu import CpuWatch


class Inference:
    """`run` is a whole trial. Its three parts can also be driven one at a time."""

    def __init__(self, session: Session) -> None:
        config = session.experiment.scenario
        assert isinstance(config, InferenceConfig)
        self.session = session
        self.config = config
        self.calls: list[Call] = []
        self.cpu: CpuUse | None = None

    def run(self) -> Rank:
        self.start()
        if self.config.latency:
            self.measure()
        record = self.finish()
        # These make calls of their own, so they come after everything that they could disturb.
        if self.config.efficiency:
            record_work(self, record)
        if self.config.profile:
            record_profile(self, record)
        return record

    def start(self) -> None:
        """Leaves the model loaded and warm, with `loop` ready to time it."""
        self._prepare()
        self._load()
        self.session.cleanup.enter_context(self.backend.calling())
        self.call = self.backend.bind()
        self.clock = clock_for(self.backend.devices())
        workload = self.backend.workload
        timed = self._timed_forward
        if workload.method == "generate":
            timed = TimedGeneration(self.call, self.clock, workload, self.backend.source.config)
        self.loop = Loop(timed, self.session.report, self.ranks)
        self.session.report(Progress("first call"))
        self.first_call = self._first_call()
        runs = self.config.warmup_runs
        self.warmup, self.steady = self.loop.warm_up(
            0 if runs == "auto" and not self.config.latency else runs, self.first_call["latency"]
        )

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
        session.report(Progress("reading the model"))
        source: Pretrained = locate(session.experiment.model.implementation)(session)
        model_type = source.config.model_type
        if spec.model_type not in (None, model_type):
            raise Unsupported(f"backend.model_type={spec.model_type}, but the model is a {model_type}. Remove the key.")
        task = choose_task(source, spec.task)
        workload, maker = self._workload(source, task)
        self.backend: Backend = locate(spec.implementation)(session, source, task, workload, device)
        self.backend.prepare()
        self._environment["model_files"] = source.fingerprint()
        self._maker, self._shapes = maker, maker.shapes
        self._resolved = {
            "task": task.name,
            "processor": maker.processor_name,
            "library": "transformers",
            "model_type": model_type,
            "version": version,
            "device": spec.device or device.type,
        }

    def _workload(self, source: Pretrained, task: Task) -> tuple[Workload, InputMaker]:
        config = self.config
        method = config.method if config.method != "auto" else "generate" if task.generates else "forward"
        if method == "generate" and not task.generates:
            raise Unsupported(f"scenario.method=generate does not fit the task {task.name}. Use forward or auto.")
        new_tokens = config.new_tokens or NEW_TOKENS
        if method == "generate":
            kwargs = generate_kwargs(new_tokens, config.generate_kwargs, source.config.model_type)
            unused = config.changed("forward_kwargs")
        else:
            kwargs, unused = dict(config.forward_kwargs), config.changed("generate_kwargs")
            check_forward_kwargs(source.model_class(task.auto_class), kwargs)
            if self.session.experiment.asked.get("scenario", {}).get("new_tokens"):
                unused.append("new_tokens")
        for key in unused:
            self.session.note(f"scenario.{key}", f"the method is {method}")
        maker = InputMaker(self.session, source, config.input_shapes, new_tokens if method == "generate" else 0)
        return Workload(method, maker.make(task), kwargs), maker

    def reseed(self) -> None:
        for seed in (random.seed, np.random.seed, torch.manual_seed):  # transformers' set_seed would import peft
            seed(self.session.experiment.backend.seed)

    def _load(self) -> None:
        self.session.report(Progress("loading"))
        self.reseed()
        if self.session.owns_process:
            # What the imports made is never garbage. Scanning it would put pauses of 100 ms and more into calls.
            gc.freeze()
        else:
            if self.backend.device.type == "cuda":
                torch.cuda.reset_peak_memory_stats(self.backend.device)
            with suppress(memory.Unavailable):
                memory.reset_resident_peak()
        self.ranks.start_together()
        self._load_seconds, _ = clock_for([self.backend.device]).time(self.backend.load)

    def _timed_forward(self) -> Call:
        return Call(latency=self.clock.time(self.call)[0])

    def _first_call(self) -> Call:
        method = self.backend.workload.method
        try:
            return self.loop.call()
        except (TypeError, ValueError, RuntimeError) as error:
            self._maker.refuse_if_caused(error)
            if re.search("not used by the model|unexpected keyword argument", str(error)):
                for key in getattr(self.config, f"{method}_kwargs"):
                    if f"'{key}'" in str(error):
                        raise Unsupported(
                            f"scenario.{method}_kwargs.{key} is not an argument of this model's {method}. "
                            "Correct it or remove it."
                        ) from error
            raise

    def measure(self) -> None:
        with self.backend.watching():
            watch = CpuWatch()
            self.calls = self.loop.measure(self.config.iterations, self.config.duration)
            self.cpu = watch.use()

    def finish(self) -> Rank:
        """Measure memory and read what ran. No call may be timed after this."""
        probe = memory.MemoryPass(self.backend.devices(), self.ranks, self.session.owns_process)
        if self.config.memory:
            self.session.report(Progress("measuring memory"))
            probe.samples["memory.weights"] = [self.backend.weight_bytes()]
            probe.run(self.call)
        if self.config.energy:
            probe.unavailable["energy.total"] = (
                "steadybench does not measure energy: sampling a power meter would disturb the timed calls"
            )
        workload = self.backend.workload
        timings = self.backend.timings()
        effective: dict[str, Any] = self.backend.effective() | {
            "world_size": self.ranks.world_size,
            "task": self.backend.task.name,
            "method": workload.method,
            "input_shapes": self._shapes,
        }
        if workload.method == "generate":
            effective["new_tokens"] = self.first_call["new_tokens"]
        return Rank(
            rank=self.ranks.rank,
            method=workload.method,
            batch_size=self._shapes["batch_size"],
            load=self._load_seconds,
            first_call=self.first_call,
            warmup=self.warmup,
            steady=self.steady,
            calls=self.calls,
            cpu=self.cpu,
            memory=probe.samples,
            unavailable=probe.unavailable,
            timings=timings,
            resolved=self._resolved,
            effective=effective,
            environment=self._environment,
            warnings=self.session.warnings,
        )

"""The inference scenario: load, first call, warm-up, timed calls, then memory."""

import re

from steadybench.config.scenario import NEW_TOKENS, InferenceConfig
from steadybench.core.errors import Unsupported
from steadybench.core.result import Call, Rank
from steadybench.engines.pytorch.efficiency.record import record_work
from steadybench.engines.pytorch.generation import TimedGeneration, generate_kwargs
from steadybench.hf.models.source import Source
from steadybench.hf.scores.drift import Drift
from steadybench.hf.tasks.arguments import check_forward_kwargs
from steadybench.hf.tasks.inputs import InputMaker
from steadybench.hf.tasks.registry import Task
from steadybench.measure import memory
from steadybench.measure.clocks import clock_for
from steadybench.measure.engine import Workload
from steadybench.measure.loop import Loop
from steadybench.measure.session import Progress, Session, Stage
from steadybench.scenarios.base import Scenario
from steadybench.system.cpu import CpuWatch


class Inference(Scenario):
    """`run` is a whole trial. Its three parts can also be driven one at a time."""

    def __init__(self, session: Session) -> None:
        config = session.experiment.scenario
        assert isinstance(config, InferenceConfig)
        super().__init__(session)
        self.config = config

    def run(self) -> Rank:
        self._prepare()
        # The reference is made before the load, so that the two models are never held together.
        drift = Drift(self.engine, self.config) if self.config.drift else None
        self._warm()
        if self.config.latency:
            self.measure()
        record = self.finish()
        # These make calls of their own, so they come after everything that they could disturb.
        if self.config.efficiency:
            record_work(self, record)
        if drift:
            record["quality"] = drift.measure()
        return record

    def start(self) -> None:
        """Leaves the model loaded and warm, with `loop` ready to time it."""
        self._prepare()
        self._warm()

    def _warm(self) -> None:
        self._load()
        self.call = self.engine.bind()
        self.clock = clock_for(self.engine.devices())
        workload = self.engine.workload
        timed = self._timed_forward
        if workload.method == "generate":
            timed = TimedGeneration(self.call, self.clock, workload, self.engine.source.config)
        self.loop = Loop(timed, self.session.report, self.ranks)
        self.session.report(Progress("first call", stage=Stage.FIRST_CALL))
        self.first_call = self._first_call()
        runs = self.config.warmup_runs
        self.warmup, self.steady = self.loop.warm_up(
            0 if runs == "auto" and not self.config.latency else runs, self.first_call["latency"]
        )

    def _workload(self, source: Source, task: Task) -> Workload:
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
        inputs = maker.make(task)
        self._maker, self._shapes, self._processor = maker, maker.shapes, maker.processor_name
        return Workload(method, inputs, kwargs)

    def _timed_forward(self) -> Call:
        return Call(latency=self.clock.time(self.call)[0])

    def _first_call(self) -> Call:
        method = self.engine.workload.method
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
        with self.engine.watching():
            watch = CpuWatch()
            self.calls = self.loop.measure(self.config.iterations, self.config.duration)
            self.cpu = watch.use()

    def finish(self) -> Rank:
        """Measure memory and read what ran. No call may be timed after this."""
        probe = memory.MemoryPass(self.engine.devices(), self.ranks, self.session.owns_process)
        if self.config.memory:
            self.session.report(Progress("measuring memory"))
            probe.samples["memory.weights"] = [self.engine.weight_bytes()]
            self.engine.measure_memory(probe, self.call)
        if self.config.energy:
            probe.unavailable["energy.total"] = (
                "steadybench does not measure energy: sampling a power meter would disturb the timed calls"
            )
        record = self._record(probe.samples, probe.unavailable)
        if record["method"] == "generate":
            record["effective"]["new_tokens"] = self.first_call["new_tokens"]
        return record

"""The inference scenario: a sample is one forward or generate call."""

from collections.abc import Callable
from functools import partial
from types import AsyncGeneratorType, CoroutineType, GeneratorType

from steadybench.config.scenario import InferenceConfig
from steadybench.core import samples
from steadybench.core.errors import Unsupported
from steadybench.core.result import Call, Rank
from steadybench.measure.clocks import Clock
from steadybench.measure.engine import Subject, Workload
from steadybench.measure.scenario import TimedScenario

_LAZY = (CoroutineType, GeneratorType, AsyncGeneratorType, map, filter)
_LARGE_ERROR, _LOW_AGREEMENT = 0.25, 0.6


class Inference(TimedScenario):
    config: InferenceConfig

    def run(self) -> Rank:
        self._prepare()
        # A reference is made before the load, so that the two models are never held together.
        drift = self.engine.subject.drift(self.engine.workload, self.config) if self.config.drift else None
        self._warm()
        record = self._measured()
        if drift:
            record["quality"] = drift(self.engine)
            self._warn_of_drift(record["quality"]["scores"])
        return record

    def _workload(self, subject: Subject) -> Workload:
        return subject.workload(self.config)

    def _bind(self, clock: Clock) -> Callable[[], Call]:
        if self.engine.workload.method == "generate":
            self.call = self.engine.generate(clock.mark)
            return partial(self._generation, clock)
        self.call = self.engine.forward()
        return partial(self._forward, clock)

    def _forward(self, clock: Clock) -> Call:
        latency, output = clock.time(self.call)
        if isinstance(output, _LAZY):
            raise Unsupported(
                f"The call returns a {type(output).__name__} object, whose work has not begun, so its time would be "
                "false. Finish the work inside the call, with list(…) or asyncio.run(…)."
            )
        call = Call(latency=latency)
        self.engine.add_details(call, output)
        return call

    def _generation(self, clock: Clock) -> Call:
        if self.engine.workload.kwargs.get("do_sample"):  # so that every round draws the same tokens
            self.session.reseed()
        latency, output = clock.time(self.call)
        return self.engine.count(output).as_call(latency, clock.marks())

    def finish(self) -> Rank:
        record = super().finish()
        if record["method"] == "generate":
            effective, calls = record["effective"], self.calls[: self.loop.batches]
            effective["new_tokens"] = max(call["new_tokens"] for call in (self.first_call, *calls))
            if self.config.stop == "natural":
                effective["stop"] = "natural"
                if calls:
                    effective["generated_tokens"] = sum(map(samples.generated, calls))
        return record

    def _warn_of_drift(self, scores: dict[str, float | None]) -> None:
        error, agreement = scores.get("output_error"), scores.get("agreement")
        if error is not None and error > _LARGE_ERROR:
            seen = f"an output error of {error:.2g}"
        elif agreement is not None and agreement < _LOW_AGREEMENT:
            seen = f"only {agreement:.0%} of its predictions are the same"
        else:
            return
        remedy = self.session.experiment.quantization.remedy() or "more bits or a wider dtype"
        self.session.warn(
            "large_drift",
            f"This is far from the float32 model ({seen}), so its speed may be of no use. Try {remedy}.",
        )

"""The training scenario: a sample is one optimizer step that changed the weights."""

import math
from collections import Counter
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

from steadybench.config.training import TrainingConfig
from steadybench.core.errors import PointFailure
from steadybench.core.result import Call, FailedStep, Rank
from steadybench.measure.clocks import Clock
from steadybench.measure.engine import Arrays, Batch, Subject, Workload
from steadybench.measure.scenario import TimedScenario
from steadybench.measure.session import Session

_NOT_FINITE, _SKIPPED = "gave a loss of NaN or infinity", "changed no weight, since the gradients overflowed"
# The most in a row. A loss scaler halves its scale at each overflow, and may start from 2**16.
_PATIENCE = {_NOT_FINITE: 5, _SKIPPED: 32}
_ADVICE = (
    "Lower scenario.learning_rate, or keep the weights in float32 or bfloat16 with backend.torch_dtype; float16 is "
    "safe only through backend.autocast_enabled."
)


class Training(TimedScenario):
    config: TrainingConfig

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._losses: list[float | None] = []
        self._failed: list[FailedStep] = []

    def _workload(self, subject: Subject) -> Workload:
        workload, each = subject.training_workload(self.config), self.config.gradient_accumulation_steps
        self._steps: list[list[Arrays]] = [[workload.inputs] * each]  # this rank's batches in each step of a round
        self._current = 0
        if workload.batches:
            self._deal(workload, each)
        return workload

    def _deal(self, workload: Workload, each: int) -> None:
        """Share the batches out, `each` to a rank and step. The last step is filled up from the first batches."""
        batches, ranks = workload.batches, self.session.ranks
        size, own = each * ranks.world_size, slice(ranks.rank * each, (ranks.rank + 1) * each)
        largest = next(n for n, batch in enumerate(batches) if batch.inputs is workload.inputs)
        steps = [[batches[(start + n) % len(batches)] for n in range(size)] for start in range(0, len(batches), size)]
        self._steps = [[batch.inputs for batch in step[own]] for step in steps]
        workload.batches = [
            Batch(step[own][0].inputs, sum(batch.rows for batch in step), sum(batch.tokens for batch in step))
            for step in steps
        ]
        workload.inputs = workload.batches[largest // size].inputs

    def _use(self, index: int) -> None:
        self._current = index
        super()._use(index)

    @property
    def _batches_in_step(self) -> int:
        return self.config.gradient_accumulation_steps * self.session.ranks.world_size

    def _bind(self, clock: Clock) -> Callable[[], Call]:
        self.call = self.engine.train(self._steps[self._current], clock.mark)
        return partial(self._sample, clock)

    def _sample(self, clock: Clock) -> Call:
        """A step that did not do its work is faster than one that did, so it is recorded apart and taken again."""
        is_first, failed = not self._losses, self._failed
        if is_first:
            self.session.reseed()  # dropout then draws the same numbers, whatever loading has drawn
        in_a_row: Counter[str] = Counter()
        while True:
            latency, output = clock.time(self.call)
            loss, has_updated = self.engine.outcome(output)
            self._losses.append(loss if math.isfinite(loss) else None)
            if len(self._losses) == 1:
                self._first_output = self.engine.readable(output)
            is_finite, has_updated = map(self.session.ranks.all_agree, (math.isfinite(loss), has_updated))
            if is_finite and has_updated:
                break
            cause = _SKIPPED if is_finite else _NOT_FINITE
            failed.append(FailedStep(step=len(self._losses), latency=latency, cause=cause))
            in_a_row[cause] += 1
            if in_a_row[cause] == _PATIENCE[cause]:
                raise PointFailure(
                    f"Training diverged: from step {len(self._losses) - in_a_row.total() + 1} on, {in_a_row[cause]} "
                    f"steps {cause}, and the time of such steps would not be true. {_ADVICE}"
                )
        passes = [end - start for start, end in pairwise([0.0, *clock.marks()])]
        workload, forward, backward = self.engine.workload, sum(passes[::2]), sum(passes[1::2])
        return Call(
            latency=latency + is_first * sum(step["latency"] for step in failed),  # one of those did the compiling
            parts={"forward": forward, "backward": backward, "optimizer": max(0, latency - forward - backward)},
            loss=loss,
            rows=workload.shapes["batch_size"] * self._batches_in_step,
            tokens=workload.tokens * self._batches_in_step,
        )

    def finish(self) -> Rank:
        if not self.calls:  # the first step's passes ran before the optimizer had any state, so the peak lacks it
            self.loop.call()
        return super().finish()

    def output(self) -> Any:
        """That of the first step, since later ones depend on how many came before."""
        return self._first_output

    def _weigh(self) -> None:
        super()._weigh()
        self.session.ranks.start_together()
        self.readings.samples |= {name: [size] for name, size in self.engine.step_bytes().items()}

    def _record(self) -> Rank:
        record = super()._record()
        self._tell_of_failed_steps(record["effective"].get("loss_scaling", False))
        record["training"] = {"losses": self._losses, "failed": self._failed}
        record["effective"]["gradient_accumulation_steps"] = self.config.gradient_accumulation_steps
        record["effective"]["samples_per_step"] = record["batch_size"] * self._batches_in_step
        return record

    def _tell_of_failed_steps(self, scales_loss: bool) -> None:
        for cause, count in Counter(step["cause"] for step in self._failed).items():
            first = next(step["step"] for step in self._failed if step["cause"] == cause)
            seen = f"{count} of {len(self._losses)} steps {cause} (the first: step {first})."
            is_usual = scales_loss and cause == _SKIPPED and count <= _PATIENCE[cause]
            self.session.warn(
                "loss_scale" if is_usual else "failed_steps",
                f"{seen} They were taken again, and are in no time of a step. "
                + ("A loss scaler finds its scale in this way." if is_usual else _ADVICE),
            )

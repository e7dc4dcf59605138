"""Timing and counting the tokens of a generate call."""

from collections.abc import Callable
from typing import Any

from transformers import StoppingCriteria, StoppingCriteriaList

from steadybench.result import Call
from steadybench.runtime.backends.base import Workload
from steadybench.runtime.clocks import Clock


def generate_kwargs(new_tokens: int, given: dict[str, Any]) -> dict[str, Any]:
    """Greedy unless asked otherwise. The minimum keeps an end-of-text token from cutting a call short."""
    return {"do_sample": False, "num_beams": 1, **given, "max_new_tokens": new_tokens, "min_new_tokens": new_tokens}


class _TokenMarks(StoppingCriteria):
    """A stopping rule that never stops. transformers consults it as soon as each token has been chosen.

    A streamer would copy each token to the host, which stalls a GPU, and beam search refuses one.
    """

    def __init__(self, clock: Clock) -> None:
        self._mark = clock.mark
        self.lengths: list[int] = []

    def __call__(self, input_ids: Any, scores: Any, **kwargs: Any) -> bool:
        self._mark()
        self.lengths.append(input_ids.shape[-1])
        return False


class TimedGeneration:
    def __init__(self, call: Callable[..., Any], clock: Clock, workload: Workload, model_config: Any) -> None:
        self._clock = clock
        self._marks = _TokenMarks(clock)
        self._call = call
        self._criteria = StoppingCriteriaList([self._marks])
        prompt = workload.inputs.get("input_ids")
        # An encoder-decoder's output starts with one start token; any other model's with its prompt.
        self._prompt_length = 1 if model_config.is_encoder_decoder or prompt is None else prompt.shape[-1]

    def _generate(self) -> Any:
        return self._call(stopping_criteria=self._criteria)

    def __call__(self) -> Call:
        self._marks.lengths.clear()
        latency, output = self._clock.time(self._generate)
        sequences, length = getattr(output, "sequences", output).shape
        call = Call(latency=latency, new_tokens=length - self._prompt_length, sequences=sequences)
        # Speculative decoding yields several tokens in a step, and then no token has a time of its own.
        if self._marks.lengths == list(range(self._prompt_length + 1, length + 1)):
            call["token_times"] = self._clock.marks()
        return call

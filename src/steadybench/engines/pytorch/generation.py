"""Timing and counting the tokens of a generate call."""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any

from transformers import LogitsProcessor, LogitsProcessorList, StoppingCriteria, StoppingCriteriaList

from steadybench.core.result import Call
from steadybench.measure.clocks import Clock
from steadybench.measure.engine import Workload

_GENERATE_LOG = logging.getLogger("transformers.generation.utils")


def generate_kwargs(new_tokens: int, given: dict[str, Any], model_type: str = "") -> dict[str, Any]:
    """Greedy unless asked otherwise. The minimum keeps an end-of-text token from cutting a call short."""
    kwargs = {"do_sample": False, "num_beams": 1}
    if model_type == "whisper":
        # Left alone, it decodes again from each timestamp that it predicts, and strips tokens from what it returns.
        given = {"force_unique_generate_call": True, **given}
        if given.get("do_sample"):  # it samples by its temperature alone
            given.setdefault("temperature", 1.0)
    return {**kwargs, **given, "max_new_tokens": new_tokens, "min_new_tokens": new_tokens}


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


class _PromptLength(LogitsProcessor):
    """Sees how many tokens the decoder starts from. Whisper, BLIP and others make or change that prompt themselves."""

    length: int | None = None

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        if self.length is None:
            self.length = input_ids.shape[-1]
        return scores


class TimedGeneration:
    def __init__(self, call: Callable[..., Any], clock: Clock, workload: Workload, model_config: Any) -> None:
        self._clock = clock
        self._marks = _TokenMarks(clock)
        self._generate = partial(call, stopping_criteria=StoppingCriteriaList([self._marks]))
        self._processors = workload.kwargs.get("logits_processor") or []
        self._called = False
        prompt = workload.inputs.get("input_ids")
        # Stands only for a generate of the model's own that consults no logits processor.
        self._prompt_length = 1 if model_config.is_encoder_decoder or prompt is None else prompt.shape[-1]

    def _first(self) -> tuple[float, Any]:
        probe = _PromptLength()
        processors = LogitsProcessorList([probe, *self._processors])
        timed = self._clock.time(partial(self._generate, logits_processor=processors))
        self._called = True
        if probe.length is not None:
            self._prompt_length = probe.length
        return timed

    def _again(self) -> tuple[float, Any]:
        """generate repeats its advice in every call. The first call has logged it, and writing it would be timed."""
        before, _GENERATE_LOG.disabled = _GENERATE_LOG.disabled, True
        try:
            return self._clock.time(self._generate)
        finally:
            _GENERATE_LOG.disabled = before

    def __call__(self) -> Call:
        self._marks.lengths.clear()
        latency, output = self._again() if self._called else self._first()
        sequences, length = (output["sequences"] if isinstance(output, dict) else output).shape
        call = Call(latency=latency, new_tokens=length - self._prompt_length, sequences=sequences)
        # Speculative decoding yields several tokens in a step, and then no token has a time of its own.
        if self._marks.lengths == list(range(self._prompt_length + 1, length + 1)):
            call["token_times"] = self._clock.marks()
        return call

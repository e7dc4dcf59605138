"""Timing and counting the tokens of a generate call."""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any

from transformers import LogitsProcessor, LogitsProcessorList, StoppingCriteria, StoppingCriteriaList

from steadybench.measure.engine import Tokens, Workload

_GENERATE_LOG = logging.getLogger("transformers.generation.utils")


class _TokenMarks(StoppingCriteria):
    """A stopping rule that never stops. transformers consults it as soon as each token has been chosen.

    A streamer would copy each token to the host, which stalls a GPU, and beam search refuses one.
    """

    def __init__(self, mark: Callable[[], None]) -> None:
        self._mark = mark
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


class Generation:
    """A generate call that marks each token, and can tell afterwards how many it made."""

    def __init__(self, call: Callable[..., Any], mark: Callable[[], None], workload: Workload, config: Any) -> None:
        self._marks = _TokenMarks(mark)
        self._generate = partial(call, stopping_criteria=StoppingCriteriaList([self._marks]))
        self._processors = workload.kwargs.get("logits_processor") or []
        self._called = False
        prompt = workload.inputs.get("input_ids")
        # Stands only for a generate of the model's own that consults no logits processor.
        self._prompt_length = 1 if config.is_encoder_decoder or prompt is None else prompt.shape[-1]

    def __call__(self, **kwargs: Any) -> Any:
        self._marks.lengths.clear()
        if not self._called:
            return self._first()
        # generate repeats its advice in every call. The first call has logged it, and writing it would be timed.
        before, _GENERATE_LOG.disabled = _GENERATE_LOG.disabled, True
        try:
            return self._generate(**kwargs)
        finally:
            _GENERATE_LOG.disabled = before

    def _first(self) -> Any:
        probe = _PromptLength()
        output = self._generate(logits_processor=LogitsProcessorList([probe, *self._processors]))
        self._called = True
        if probe.length is not None:
            self._prompt_length = probe.length
        return output

    def count(self, output: Any) -> Tokens:
        sequences, length = (output["sequences"] if isinstance(output, dict) else output).shape
        one_by_one = self._marks.lengths == list(range(self._prompt_length + 1, length + 1))
        return Tokens(sequences, length - self._prompt_length, one_by_one)

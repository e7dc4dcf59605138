"""A generate call: timing and counting its tokens, and its cache."""

import logging
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from transformers import EosTokenCriteria, StoppingCriteria, StoppingCriteriaList, StopStringCriteria, cache_utils

from steadybench.core.errors import Unsupported
from steadybench.engines.pytorch.module import Step, require
from steadybench.measure.engine import Tokens, Workload

_GENERATE_LOG = logging.getLogger("transformers.generation.utils")
_QUANTIZERS = {"quanto": ("optimum.quanto", "optimum-quanto"), "hqq": ("hqq", "hqq")}


def stops_naturally(workload: Workload) -> bool:
    return workload.kwargs.get("min_new_tokens") != workload.kwargs.get("max_new_tokens")


class _StepMarks(StoppingCriteria):
    """A stopping rule that never stops. transformers consults it as soon as each step has chosen its tokens.

    A streamer would copy each token to the host, which stalls a GPU, and beam search refuses one.
    """

    def __init__(self, mark: Callable[[], None]) -> None:
        self._mark = mark
        self.lengths: list[int] = []

    def __call__(self, input_ids: Any, scores: Any, **kwargs: Any) -> bool:
        self._mark()
        self.lengths.append(input_ids.shape[-1])
        return False


@dataclass
class Watch:
    """What an engine has seen inside generate. It outlives the call of one batch."""

    called: bool = False
    drafts: list[tuple[int, int]] = field(default_factory=list)  # proposed and accepted, by step of the last call
    endings: StoppingCriteriaList = field(default_factory=StoppingCriteriaList)  # by which a row ends before others

    def see_draft(self, proposed: int, accepted: int) -> None:
        self.drafts.append((proposed, accepted))

    def see_rules(self, rules: list[Any]) -> None:
        self.endings[:] = [rule for rule in rules if isinstance(rule, EosTokenCriteria | StopStringCriteria)]


class Generation:
    """A generate call that marks each step, and can tell afterwards what it made."""

    def __init__(
        self,
        call: Callable[..., Any],
        mark: Callable[[], None],
        workload: Workload,
        config: Any,
        watch: Watch | None = None,
    ) -> None:
        self._marks = _StepMarks(mark)
        self._generate = partial(call, stopping_criteria=StoppingCriteriaList([self._marks]))
        self._watch = watch or Watch()
        self._stops_naturally = stops_naturally(workload)
        prompt = workload.inputs.get("input_ids")
        self._prompt_length = 1 if config.is_encoder_decoder or prompt is None else prompt.shape[-1]
        # Whisper, BLIP and others make or change the decoder's prompt themselves.
        is_text = prompt is not None and not config.is_encoder_decoder and "pixel_values" not in workload.inputs
        self._prompt_is_kept = is_text and not workload.kwargs.get("token_healing")

    def __call__(self, **kwargs: Any) -> Any:
        self._marks.lengths.clear()
        self._watch.drafts.clear()
        # generate repeats its advice in every call. The first call has logged it, and writing it would be timed.
        before, _GENERATE_LOG.disabled = _GENERATE_LOG.disabled, _GENERATE_LOG.disabled or self._watch.called
        self._watch.called = True
        try:
            return self._generate(**kwargs)
        finally:
            _GENERATE_LOG.disabled = before

    def count(self, output: Any) -> Tokens:
        sequences = output["sequences"] if isinstance(output, dict) else output
        marked, drafts, start = self._marks.lengths, self._watch.drafts, self._prompt_length
        if marked and not self._prompt_is_kept:
            start = marked[0] - 1 - (drafts[0][1] if drafts else 0)
        steps = [after - before for before, after in pairwise([start, *marked])]
        return Tokens(
            sequences=len(sequences),
            new_tokens=sequences.shape[-1] - start,
            one_by_one=set(steps) == {1} and not drafts,
            rows=self._row_lengths(sequences, start) if self._stops_naturally else (),
            steps=steps if min(steps, default=0) > 0 else (),  # Whisper may start again, at another temperature
            drafted=sum(proposed for proposed, _ in drafts) if drafts else None,
        )

    def _row_lengths(self, sequences: Any, start: int) -> list[int]:
        """By the call's own stopping rules, since what follows a row's end may be any token, the end token too."""
        rows, length = sequences.shape
        if rows == 1:
            return [length - start]
        going = torch.ones(rows, dtype=torch.bool, device=sequences.device)
        counts = going.long()
        for end in range(start + 1, length):
            going &= ~self._watch.endings(sequences[:, :end], None)
            counts += going
        return counts.tolist()


def _kind(cache: Any) -> str:
    """The `cache_implementation` that makes such a cache; the class's name for a model's own."""
    cache = getattr(cache, "self_attention_cache", cache)
    offloaded = getattr(cache, "offloading", False)
    return {
        cache_utils.DynamicCache: "offloaded" if offloaded else "dynamic",
        cache_utils.StaticCache: "offloaded_static" if offloaded else "static",
        cache_utils.QuantizedCache: "quantized",
    }.get(type(cache), type(cache).__name__)


class Cache(Step):
    key = "backend.cache_implementation"
    _seen: str | None = None

    @property
    def _asked(self) -> str | None:
        return self.config.cache_implementation if self.engine.workload.method == "generate" else None

    def prepare(self, loader: dict[str, Any]) -> None:
        asked = self._asked
        if asked is None:
            if self.config.cache_implementation:
                self.session.note(self.key, f"the method is {self.engine.workload.method}")
        elif asked.startswith("offloaded") and self.engine.device.type != "cuda":
            raise Unsupported(
                f"{self.key}={asked} moves the cache off a CUDA GPU, and the device is {self.engine.device}. "
                "Use dynamic or static."
            )
        elif asked.endswith("static") and self.engine.source.config.model_type == "blip":
            raise Unsupported(f"{self.key}={asked} has no room for the image's tokens in BLIP. Use dynamic.")
        elif asked == "quantized":
            name = (self.engine.workload.kwargs.get("cache_config") or {}).get("backend", "quanto")
            module, package = _QUANTIZERS.get(str(name).lower(), _QUANTIZERS["quanto"])
            require(module, f"{self.key}=quantized", package)

    def apply(self, model: Any) -> Any:
        if self._asked:
            self.engine.stepping.generation_config.cache_implementation = self._asked
        return model

    def probing(self) -> AbstractContextManager[Any]:
        hook: AbstractContextManager[Any] = self.engine.stepping.register_forward_hook(self._see)
        return hook

    def _see(self, module: Any, args: Any, output: Any) -> None:
        for part in output.values() if isinstance(output, dict) else ():
            if isinstance(part, cache_utils.Cache):
                self._seen = _kind(part)

    def effective(self, model: Any) -> dict[str, Any]:
        if self.engine.workload.method != "generate":
            return {}
        if self._asked not in (None, self._seen):
            used = f"a {self._seen} one" if self._seen else "none"
            self.session.warn(
                "cache_differs",
                f"A {self._asked} cache was asked for, but generate used {used}. The model, an adapter or "
                f"use_cache=false decided that; remove {self.key} or the cause.",
            )
        return {"cache": self._seen}

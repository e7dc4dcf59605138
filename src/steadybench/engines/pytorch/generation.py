"""A generate call: timing and counting its tokens, its cache, and how it decodes."""

import json
import logging
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from transformers import (
    GenerationMixin,
    LogitsProcessor,
    LogitsProcessorList,
    StoppingCriteria,
    StoppingCriteriaList,
    cache_utils,
)

from steadybench.config.model import PretrainedConfig
from steadybench.core.errors import Unsupported
from steadybench.engines.pytorch.module import Step, require
from steadybench.hf.models import internals
from steadybench.measure.engine import Tokens, Workload

_GENERATE_LOG = logging.getLogger("transformers.generation.utils")
_QUANTIZERS = {"quanto": ("optimum.quanto", "optimum-quanto"), "hqq": ("hqq", "hqq")}
# They choose which token comes, or how many. The count is recorded, and the choice costs nothing.
_FREE = (
    *("max_length", "max_new_tokens", "min_length", "min_new_tokens", "suppress_tokens", "begin_suppress_tokens"),
    *("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"),
    *("forced_bos_token_id", "forced_eos_token_id"),
)
# Settings that do nothing unless one of the first is set.
_ONLY_WITH = {
    ("do_sample",): ("temperature", "top_p", "min_p", "top_h", "typical_p", "epsilon_cutoff", "eta_cutoff"),
    ("do_sample", "penalty_alpha"): ("top_k",),
    ("num_beams",): ("early_stopping", "length_penalty", "num_beam_groups", "diversity_penalty", "low_memory"),
    ("prompt_lookup_num_tokens",): ("max_matching_ngram_size",),
    ("assistant_early_exit", "use_mtp"): (
        *("num_assistant_tokens", "num_assistant_tokens_schedule", "assistant_confidence_threshold"),
        *("assistant_lookbehind", "target_lookbehind"),
    ),
    ("return_dict_in_generate",): ("output_scores", "output_logits"),
}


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


def _changing_the_work(settings: dict[str, Any]) -> dict[str, Any]:
    """Any setting that is not known to be idle counts, so that one which transformers adds later is shown."""
    on = {key: value for key, value in settings.items() if key == "use_cache" or value not in (False, [], "dynamic")}
    idle = {name for switches, names in _ONLY_WITH.items() if not on.keys() & switches for name in names}
    idle |= {*_FREE, "return_dict_in_generate", *(["guidance_scale"] if on.get("guidance_scale") == 1 else ())}
    plain: dict[str, Any] = json.loads(json.dumps({k: v for k, v in on.items() if k not in idle}, default=str))
    return plain


class Decoding(Step):
    """The call's arguments decide how generate decodes, and where they are silent, the checkpoint does."""

    def effective(self, model: Any) -> dict[str, Any]:
        workload = self.engine.workload
        if workload.method != "generate" or not isinstance(self.engine.stepping, GenerationMixin):
            return {}
        settings = _changing_the_work(internals.generation_settings(self.engine.stepping, workload.kwargs))
        if self.engine.source.checkpoint:
            self._tell_who_chose(settings)
        return {"use_cache": settings.pop("use_cache", True), "decoding": settings}

    def _tell_who_chose(self, settings: dict[str, Any]) -> None:
        asked = {*self.engine.workload.kwargs, *self.config.changed("cache_implementation")}
        model = self.session.experiment.model
        of_model = (model.overrides if isinstance(model, PretrainedConfig) else {}) | self.config.model_kwargs
        if "use_cache" in of_model and "use_cache" not in asked:
            asked.add("use_cache")
            if (used := settings.get("use_cache", True)) != of_model["use_cache"]:
                self.session.warn(
                    "option_ignored",
                    "generate goes by this checkpoint's generation config, and not by use_cache in its config. "
                    f"Set scenario.generate_kwargs.use_cache={json.dumps(not used)}.",
                )
        if chosen := {key: value for key, value in settings.items() if key not in asked}:
            found = ", ".join(f"{key}={json.dumps(value)[:40]}" for key, value in chosen.items())
            plain = internals.generation_defaults()
            undo = " ".join(f"scenario.generate_kwargs.{key}={json.dumps(plain[key])}" for key in chosen)
            self.session.warn(
                "checkpoint_decoding",
                f"The checkpoint's own generation settings change the work: {found}. To measure plain decoding, add "
                f"{undo}. To keep a setting without this warning, give its value there.",
            )

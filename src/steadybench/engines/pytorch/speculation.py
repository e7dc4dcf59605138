"""Speculative decoding: something cheap proposes tokens, and the model checks them all in one step."""

from functools import partial
from typing import Any

from transformers import GenerationMixin

from steadybench.config.scenario import InferenceConfig
from steadybench.core.errors import Unsupported
from steadybench.engines.pytorch.decoding import set_aside
from steadybench.engines.pytorch.module import Step
from steadybench.hf.models import census, internals
from steadybench.hf.models.draft import about_the_draft
from steadybench.hf.models.pretrained import Pretrained
from steadybench.hf.tasks import text
from steadybench.hf.tasks.processors import Processors

_KEY = "scenario.generate_kwargs"
_LOOKUP_TOKENS = 10
_WAYS = ("prompt_lookup_num_tokens", "assistant_early_exit", "use_mtp")  # transformers' own keys
# generate reads these from the config of the model that drafts, and ignores them among its arguments.
_OF_THE_DRAFT = ("num_assistant_tokens", "num_assistant_tokens_schedule", "assistant_confidence_threshold")


class Speculation(Step):
    key = "backend.draft_model"
    _way: str | None = None  # the key that turned it on
    _source: Pretrained | None = None

    def prepare(self, loader: dict[str, Any]) -> None:
        workload, changed = self.engine.workload, self.config.changed
        if workload.method != "generate":
            for key in changed("draft_model", "prompt_lookup", "draft_tokens"):
                self.session.note(f"backend.{key}", f"the method is {workload.method}")
            return
        ways = [f"backend.{key}" for key in changed("draft_model", "prompt_lookup")]
        if self.config.draft_tokens and not ways:
            self.session.note("backend.draft_tokens", "neither backend.draft_model nor backend.prompt_lookup is set")
        elif self.config.draft_tokens and "num_assistant_tokens" in workload.kwargs:
            raise Unsupported(f"backend.draft_tokens and {_KEY}.num_assistant_tokens mean the same. Keep one.")
        ways += [f"{_KEY}.{key}" for key in _WAYS if workload.kwargs.get(key)]
        if len(ways) > 1:
            raise Unsupported(f"{ways[0]} and {ways[1]} would both propose tokens. Keep one.")
        if ways:
            self._way = ways[0]
            self._refuse_what_cannot_speculate()
            self._warn_of_random_work()
        self._source = self.engine.draft_source
        if self._source:
            self._prepare_draft(self._source)

    def _refuse_what_cannot_speculate(self) -> None:
        workload = self.engine.workload
        for key, number in (
            ("scenario.input_shapes.batch_size", workload.shapes["batch_size"]),
            (f"{_KEY}.num_beams", workload.kwargs.get("num_beams")),
            (f"{_KEY}.num_return_sequences", workload.kwargs.get("num_return_sequences")),
        ):
            if number not in (None, 1):
                raise Unsupported(f"{self._way} works on one sequence at a time, and {key} is {number}. Set {key}=1.")
        if (self.engine.source.generation_settings | workload.kwargs).get("use_cache") is False:
            raise Unsupported(f"{self._way} needs a cache, and use_cache is false. Set {_KEY}.use_cache=true.")
        cache = self.config.cache_implementation or workload.kwargs.get("cache_implementation") or ""
        if self.config.prompt_lookup and cache.endswith("static") and "max_cache_len" not in workload.kwargs:
            raise Unsupported(
                f"backend.prompt_lookup may propose tokens past the end of a static cache. Set {_KEY}.max_cache_len to "
                "the longest prompt, the new tokens and the proposed ones together, or use a dynamic cache."
            )
        if workload.kwargs.get("stop_strings"):
            raise Unsupported(f"{self._way} may accept tokens past {_KEY}.stop_strings. Remove one of them.")
        if self.config.prompt_lookup:
            self._refuse_lookup_past_the_context()
        if self.config.draft_model and self.config.splits_model:
            raise Unsupported("backend.draft_model cannot serve a model that is split over ranks. Remove it.")

    def _refuse_lookup_past_the_context(self) -> None:
        """A lookup proposes as many tokens at the last step as at the first, and learned positions have an end."""
        workload, config = self.engine.workload, self.engine.source.config
        context = text.context(config, "decoder")
        if not context or config.is_encoder_decoder or getattr(config.get_text_config(), "rope_parameters", None):
            return
        room = context - workload.kwargs["max_new_tokens"] - (self.config.draft_tokens or _LOOKUP_TOKENS)
        if workload.inputs["input_ids"].shape[1] > room:
            raise Unsupported(
                f"backend.prompt_lookup may propose tokens past the model's {context:,} positions. "
                f"Set scenario.input_shapes.sequence_length={max(1, room)}, which cuts longer prompts."
            )

    def _warn_of_random_work(self) -> None:
        experiment = self.session.experiment
        if setting := experiment.model.random_because(experiment):
            why, instead = f"{setting} gives random weights", "Use a checkpoint's weights"
        elif isinstance(experiment.scenario, InferenceConfig) and not experiment.scenario.inputs:
            why, instead = "the inputs are random", "Give your own with scenario.inputs"
        else:
            return
        self.session.warn(
            "speculation_on_random",
            f"The gain of speculative decoding depends on the text, and {why}, so the acceptance rate and the times "
            f"say little about real use. {instead}.",
        )

    def _prepare_draft(self, draft: Pretrained) -> None:
        source = self.engine.source
        with about_the_draft():
            if not (draft.task.generates and draft.task_class.can_generate()):
                raise Unsupported(f"{draft.name} is a {draft.task.name} model. Name one that generates.")
            draft.fetch()
            if draft.adapter:
                draft.adapter.prepare(merge=True)
        self._tokenizers = {}
        own, its = (part.task_config.get_text_config().vocab_size for part in (source, draft))
        if own != its:  # the proposals then go through text
            for key, part in (("tokenizer", source), ("assistant_tokenizer", draft)):
                self._tokenizers[key] = Processors(part.session, part).tokenizer
                if self._tokenizers[key] is None:
                    raise Unsupported(
                        f"backend.draft_model has a vocabulary of {its:,} tokens and the model one of {own:,}, so both "
                        f"need a tokenizer, and {part.name} has none. Use a draft with the model's vocabulary."
                    )

    def apply(self, model: Any) -> Any:
        if not self._way:
            return model
        stepping, kwargs = self.engine.stepping, self.engine.workload.kwargs
        if not isinstance(stepping, GenerationMixin):
            raise Unsupported(f"{self._way} needs transformers' generate, and this model has its own. Remove the key.")
        internals.watch_drafts(stepping, self.engine.watch.see_draft)
        if self._source:
            self.engine.draft = self._load_draft(self._source)
            stepping.generate = partial(stepping.generate, assistant_model=self.engine.draft, **self._tokenizers)
        settings = (self.engine.draft if self._source else self.engine.stepping).generation_config
        if self.config.prompt_lookup:
            settings.prompt_lookup_num_tokens = self.config.draft_tokens or _LOOKUP_TOKENS
        elif self._source and self.config.draft_tokens:
            settings.num_assistant_tokens = self.config.draft_tokens
        vars(settings).update({key: kwargs[key] for key in _OF_THE_DRAFT if key in kwargs})
        if settings.num_assistant_tokens_schedule == "heuristic":  # or each call would start where the last one ended
            settings.num_assistant_tokens_schedule = "heuristic_transient"
        return model

    def _load_draft(self, source: Pretrained) -> Any:
        loader = {"dtype": self.engine.base.dtype, "device_map": {"": self.engine.devices()[0]}}
        with about_the_draft():
            draft = source.as_shipped(merge=True, **loader).eval()
        set_aside(vars(draft.generation_config), "min_length", "min_new_tokens")
        return draft

    def effective(self, model: Any) -> dict[str, Any]:
        if not self._source:
            return {}
        draft = self.engine.draft
        saved = {key: value for key, value in vars(draft.generation_config).items() if value is not None}
        tokens, schedule, confidence = map((internals.generation_defaults() | saved).get, _OF_THE_DRAFT)
        return {
            "draft": {
                "model": self.config.draft_model,
                "parameters": census.parameter_count(draft),
                "weight_bytes": census.weight_bytes(draft),
                "same_vocabulary": not self._tokenizers,
                "tokens": tokens,
                "schedule": schedule,
                "confidence": confidence,
            }
        }

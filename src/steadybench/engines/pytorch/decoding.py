"""How generate decodes. The call's arguments decide that, and where they are silent, the checkpoint does."""

import json
from typing import Any

from transformers import GenerationMixin

from steadybench.config.model import PretrainedConfig
from steadybench.engines.pytorch.step import Step
from steadybench.hf.models import internals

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


def _changing_the_work(settings: dict[str, Any]) -> dict[str, Any]:
    """Any setting that is not known to be idle counts, so that one which transformers adds later is shown."""
    on = {key: value for key, value in settings.items() if key == "use_cache" or value not in (False, [], "dynamic")}
    idle = {name for switches, names in _ONLY_WITH.items() if not on.keys() & switches for name in names}
    idle |= {*_FREE, "return_dict_in_generate", *(["guidance_scale"] if on.get("guidance_scale") == 1 else ())}
    plain: dict[str, Any] = json.loads(json.dumps({k: v for k, v in on.items() if k not in idle}, default=str))
    return plain


class Decoding(Step):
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

"""The parts of a model that a call goes through. Under generate, that is not always the model's own `forward`."""

from typing import Any

import transformers

from steadybench.measure.engine import Workload

# BLIP and its kin encode the image, and then hand over to the generate of the part with one of these names.
_TEXT_PARTS = ("text_decoder", "language_model", "text_model")


def stepping(base: Any, workload: Workload) -> Any:
    """The module whose `forward` gives the outputs. Under generate it runs for each token, by its own settings."""
    if workload.method != "generate" or type(base).generate is transformers.GenerationMixin.generate:
        return base
    parts = (getattr(base, name, None) for name in _TEXT_PARTS)
    return next((part for part in parts if isinstance(part, transformers.GenerationMixin)), base)


def called_by_generate(base: Any, workload: Workload) -> list[Any]:
    """That module, and the encoders that generate calls by themselves before the first token."""
    decoder = stepping(base, workload)
    parts = [decoder]
    if decoder is not base:
        parts += [part for part in base.children() if isinstance(part, transformers.PreTrainedModel)]
    if decoder.config.is_encoder_decoder:
        parts.append(decoder.get_encoder())
    elif decoder is base and "pixel_values" in workload.inputs:
        parts.append(base.get_encoder(modality="image"))
    return list(dict.fromkeys(parts))

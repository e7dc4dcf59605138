"""Inputs for a model without a head, which may read text, images or sound."""

from steadybench.core.errors import Unsupported
from steadybench.hf.tasks import audio, images, text
from steadybench.hf.tasks.inputs import InputMaker, Inputs


def whatever_it_takes(maker: InputMaker) -> Inputs:
    config, main = maker.config, maker.source.task_class.main_input_name
    reads_text = maker.takes("input_ids")
    if maker.takes("pixel_values") and not reads_text:
        inputs = images.pixels(maker)
    elif (maker.takes("input_values") or maker.takes("input_features")) and not reads_text:
        inputs = audio.clips(maker)
    elif reads_text or main == "input_ids":
        inputs = text.tokens(maker)
        # Two towers, as in CLIP. A language model that also takes images is complete without them.
        if maker.takes("pixel_values") and hasattr(config, "vision_config") and not hasattr(config, "image_token_id"):
            inputs |= images.pixels(maker)
    else:
        raise Unsupported(
            f"A {config.model_type} model takes {main}, and only text, images and sound can be made. "
            "It cannot be measured."
        )
    if config.is_encoder_decoder and maker.takes("decoder_input_ids"):
        inputs |= text.target(maker)
    return inputs

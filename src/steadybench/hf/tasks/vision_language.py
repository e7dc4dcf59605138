"""Inputs for models that write text about an image."""

import numpy as np

from steadybench.hf.tasks import images, text
from steadybench.hf.tasks.context import text_part
from steadybench.hf.tasks.inputs import InputMaker, Inputs
from steadybench.hf.tasks.placeholders import images_in_prompt

# These are handed the image beside the text, with no placeholder tokens in it.
_IMAGE_APART = ("vision-encoder-decoder", "blip", "git")


def _with_prompt(maker: InputMaker, inputs: Inputs, start: list[int], with_text: bool) -> Inputs:
    """Adds the text to `inputs`: the tokens of `start`, then random ones if `with_text`."""
    config = maker.config
    has_encoder = config.is_encoder_decoder or text_part(config, "decoder").is_encoder_decoder
    new_tokens = 0 if has_encoder else maker.new_tokens
    ids = np.tile(np.array(start, dtype=np.int64), (maker.rows, 1))
    if with_text:
        length = text.fit(maker, "sequence_length", "encoder", text.SHORT, new_tokens, len(start))
        ids = np.hstack([ids, text.random_tokens(maker, "encoder", maker.rows, length)])
        inputs = inputs | text.padded(maker, ids, "right" if has_encoder else "left", shortest=len(start) + 1)
    else:
        inputs = inputs | {"input_ids": ids, "attention_mask": np.ones_like(ids)}
    is_image = (inputs["input_ids"] == getattr(config, "image_token_id", None)).astype(np.int64)
    if maker.takes("mm_token_type_ids"):
        inputs["mm_token_type_ids"] = is_image
    elif config.model_type in ("gemma3", "paligemma"):  # the tokens that see each other: the image's, or the prompt's
        inputs["token_type_ids"] = is_image if config.model_type == "gemma3" else np.zeros_like(is_image)
    if has_encoder:
        return inputs | text.target(maker)
    return inputs if with_text else inputs | text.target(maker, len(start))


def _images(maker: InputMaker) -> tuple[Inputs, list[int]]:
    return (images.pixels(maker), []) if maker.config.model_type in _IMAGE_APART else images_in_prompt(maker)


def image_and_text(maker: InputMaker) -> Inputs:
    return _with_prompt(maker, *_images(maker), with_text=True)


def image_alone(maker: InputMaker) -> Inputs:
    """Under generate there is no text but a start token. A forward call scores a random caption."""
    inputs, start = _images(maker)
    if not start and maker.takes("decoder_input_ids"):
        return inputs | text.target(maker)
    if not maker.new_tokens:
        return _with_prompt(maker, inputs, start, with_text=True)
    if maker.config.model_type == "blip":  # its generate makes the start token, and drops the last one that it is given
        return inputs | text.target(maker)
    first = getattr(text_part(maker.config, "decoder"), "bos_token_id", None)
    return _with_prompt(maker, inputs, start if first is None else [*start, first], with_text=False)

"""Inputs made of pixels, alone or in a prompt. Most are drawn at the model's size, with no image library."""

from collections.abc import Callable
from typing import Any

import numpy as np

from steadybench.core.errors import Unsupported
from steadybench.hf.tasks import text
from steadybench.hf.tasks.inputs import KEY, InputMaker, Inputs

# These have one learned position for each patch, and stretch them to another size only when told to.
_FIXED_TYPES = ("vit", "deit", "vit_mae", "vit_msn", "clip_vision_model", "siglip_vision_model", "git_vision_model")
# These are handed the image beside the text, with no placeholder tokens in it.
_IMAGE_APART = ("vision-encoder-decoder", "blip", "git")
_VISION = ("vision_config", "encoder")
Size = tuple[int, int]
Images = tuple[Inputs, list[int]]  # the image inputs of the whole batch, and the tokens that start each row


def _pair(size: Any) -> Size | None:
    """Height and width from any of the ways in which configs and processors write a size."""
    if isinstance(size, dict):
        edge = size.get("shortest_edge") or size.get("longest_edge")
        size = [size.get(name) or size.get(f"max_{name}") or edge for name in ("height", "width")]
    sides = list(size) if isinstance(size, list | tuple) else [size, size]
    return (sides[0], sides[1]) if len(sides) == 2 and all(isinstance(n, int) and n > 0 for n in sides) else None


def _image_size(maker: InputMaker, default: Size | None = None) -> Size:
    """What was asked for, else `default`, the processor's size, the config's, or 224."""
    part, setting = maker.part(*_VISION), maker.processors.setting
    own = _pair(getattr(part, "image_size", None))
    call_kwargs = getattr(maker.session.experiment.scenario, f"{maker.method}_kwargs", {})
    fixed = own if part.model_type in _FIXED_TYPES and not call_kwargs.get("interpolate_pos_encoding") else None
    height, width = maker.asked("height"), maker.asked("width")
    if not (height and width):
        usual = default or (None if maker.processors.chosen_by_user else fixed)
        if not usual and setting("do_center_crop") is not False:
            usual = _pair(setting("crop_size"))
        usual = usual or _pair(setting("size")) or own or (224, 224)
        height, width = height or usual[0], width or usual[1]
    if fixed and (height, width) != fixed:
        way = f", or add scenario.{maker.method}_kwargs.interpolate_pos_encoding=true"
        raise Unsupported(
            f"This model takes images of {fixed[0]} × {fixed[1]} pixels, not {height} × {width}, because it has "
            f"learned a position for each patch. Set {KEY}height and width to that size"
            f"{way if maker.takes('interpolate_pos_encoding') else ''}."
        )
    maker.shapes |= {"height": height, "width": width}
    return height, width


def _channels(maker: InputMaker) -> int:
    part = maker.part(*_VISION)
    count = maker.fixed("num_channels", getattr(part, "num_channels", None) or getattr(part, "in_channels", None) or 3)
    if count == 3:
        del maker.shapes["num_channels"]  # colour goes without saying
    return count


def pixels(maker: InputMaker) -> Inputs:
    return {"pixel_values": maker.noise(maker.rows, _channels(maker), *_image_size(maker))}


def _llava_features(config: Any, patches: int) -> int:
    features = patches + int(config.vision_config.model_type == "clip_vision_model")  # its class token
    return features - (getattr(config, "vision_feature_select_strategy", "default") == "default")  # drops the first


# By model type: the placeholder tokens that an image's features will replace, from the config and its patches.
_PER_TILE: dict[str, Callable[[Any, int], int]] = {
    **dict.fromkeys(("llava", "vipllava"), _llava_features),
    **dict.fromkeys(("idefics3", "smolvlm"), lambda config, patches: patches // config.scale_factor**2),
    "blip-2": lambda config, patches: config.num_query_tokens,
    "gemma3": lambda config, patches: config.mm_tokens_per_image,
    "paligemma": lambda config, patches: patches,
}
_QWENS = ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe")


def _tiles(maker: InputMaker, count: int) -> Images:
    """Each image as one tile of the vision tower's own size."""
    config, vision, kind = maker.config, maker.config.vision_config, maker.config.model_type
    if kind in ("llava", "vipllava") and vision.model_type not in ("clip_vision_model", "siglip_vision_model"):
        return _from_processor(maker, count)
    if kind == "blip-2" and (count > 1 or config.image_token_id is None):
        cause = "takes one image in a prompt" if count > 1 else "needs an image_token_index, which its config lacks"
        step = f"Remove {KEY}num_images" if count > 1 else "Set model.overrides.image_token_index"
        raise Unsupported(f"A {kind} model {cause}. {step}.")
    height, width = _image_size(maker, _pair(vision.image_size))
    patch = _pair(vision.patch_size)
    assert patch
    features = _PER_TILE[kind](config, (height // patch[0]) * (width // patch[1]))
    batch = [maker.rows, count] if kind in ("idefics3", "smolvlm") else [maker.rows * count]
    drawn = maker.noise(*batch, _channels(maker), height, width)
    return {"pixel_values": drawn}, [config.image_token_id] * features * count


def _qwen(maker: InputMaker, count: int) -> Images:
    """Any size goes in, as a flat list of patches, and neighbouring patches merge into one token."""
    config, vision = maker.config, maker.config.vision_config
    step = vision.patch_size * vision.spatial_merge_size
    height, width = _image_size(maker, (16 * step, 16 * step))
    if height % step or width % step:
        raise Unsupported(f"This model takes images whose sides are multiples of {step}. Change {KEY}height and width.")
    grid = (1, height // vision.patch_size, width // vision.patch_size)
    numbers = _channels(maker) * vision.temporal_patch_size * vision.patch_size**2
    inputs = {
        "pixel_values": maker.noise(maker.rows * count * grid[1] * grid[2], numbers),
        "image_grid_thw": np.array([grid] * (maker.rows * count), dtype=np.int64),
    }
    features = [config.image_token_id] * ((height // step) * (width // step))
    return inputs, [config.vision_start_token_id, *features, config.vision_end_token_id] * count


def _from_processor(maker: InputMaker, count: int) -> Images:
    """The model's own processor on random pictures. The size is then the picture's, before it is resized or tiled."""
    from PIL import Image

    processor = maker.processors.whole()
    height, width = maker.asked("height") or 480, maker.asked("width") or 640
    maker.shapes |= {"height": height, "width": width}
    drawn = maker.random.integers(0, 256, (maker.rows, count, height, width, 3), dtype=np.uint8)
    pictures = [[Image.fromarray(picture) for picture in row] for row in drawn]
    if token := getattr(processor, "image_token", None):
        made = processor(images=pictures, text=[str(token) * count] * maker.rows, return_tensors="pt")
    else:
        made = processor(images=[picture for row in pictures for picture in row], return_tensors="pt")
    inputs = {name: value.numpy() for name, value in made.items() if hasattr(value, "numpy")}
    if "input_ids" not in inputs:
        return inputs, []
    start = inputs["input_ids"][0].tolist()
    per_token = ("input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids")
    return {name: array for name, array in inputs.items() if name not in per_token}, start


def _images(maker: InputMaker) -> Images:
    kind = maker.config.model_type
    if kind in _IMAGE_APART:
        return pixels(maker), []
    count = maker.asked("num_images") or 1
    inputs, start = (_tiles if kind in _PER_TILE else _qwen if kind in _QWENS else _from_processor)(maker, count)
    if start:
        maker.shapes |= {"num_images": count, "image_tokens": len(start)}
    return inputs, start


def _with_prompt(maker: InputMaker, inputs: Inputs, start: list[int], with_text: bool) -> Inputs:
    """Adds the text to `inputs`: the tokens of `start`, then random ones if `with_text`."""
    config = maker.config
    has_encoder = config.is_encoder_decoder or text.text_part(config, "decoder").is_encoder_decoder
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
    first = getattr(text.text_part(maker.config, "decoder"), "bos_token_id", None)
    return _with_prompt(maker, inputs, start if first is None else [*start, first], with_text=False)

"""Images for a language model, with the placeholder tokens that their features will replace."""

from collections.abc import Callable
from typing import Any

import numpy as np

from steadybench.core.errors import Unsupported
from steadybench.hf.tasks.images import channels, image_size, pair
from steadybench.hf.tasks.inputs import KEY, InputMaker, Inputs

# The image inputs of the whole batch, and the tokens that start each row.
Images = tuple[Inputs, list[int]]


def _tiles(maker: InputMaker, count: int) -> tuple[Inputs, int]:
    """Each image as one tile of the vision tower's own size, and its number of patches."""
    vision = maker.config.vision_config
    height, width = image_size(maker, pair(vision.image_size))
    patch = pair(vision.patch_size)
    assert patch
    pixels = maker.noise(maker.rows * count, channels(maker), height, width)
    return {"pixel_values": pixels}, (height // patch[0]) * (width // patch[1])


def _llava(maker: InputMaker, count: int) -> Images:
    config = maker.config
    if config.vision_config.model_type not in ("clip_vision_model", "siglip_vision_model"):
        return _from_processor(maker, count)
    inputs, features = _tiles(maker, count)
    features += config.vision_config.model_type == "clip_vision_model"  # its class token
    features -= getattr(config, "vision_feature_select_strategy", "default") == "default"  # drops the first feature
    return inputs, [config.image_token_id] * features * count


def _per_tile(features: Callable[[Any, int], int]) -> Callable[[InputMaker, int], Images]:
    def make(maker: InputMaker, count: int) -> Images:
        inputs, patches = _tiles(maker, count)
        return inputs, [maker.config.image_token_id] * features(maker.config, patches) * count

    return make


def _blip2(maker: InputMaker, count: int) -> Images:
    config = maker.config
    if count > 1 or config.image_token_id is None:
        cause = "takes one image in a prompt" if count > 1 else "needs an image_token_index, which its config lacks"
        step = f"Remove {KEY}num_images" if count > 1 else "Set model.overrides.image_token_index"
        raise Unsupported(f"A {config.model_type} model {cause}. {step}.")
    return _tiles(maker, 1)[0], [config.image_token_id] * config.num_query_tokens


def _idefics3(maker: InputMaker, count: int) -> Images:
    inputs, start = _per_tile(lambda config, patches: patches // config.scale_factor**2)(maker, count)
    pixels = inputs["pixel_values"]
    return {"pixel_values": pixels.reshape(maker.rows, count, *pixels.shape[1:])}, start


def _qwen(maker: InputMaker, count: int) -> Images:
    """Any size goes in, as a flat list of patches, and neighbouring patches merge into one token."""
    config, vision = maker.config, maker.config.vision_config
    step = vision.patch_size * vision.spatial_merge_size
    height, width = image_size(maker, (16 * step, 16 * step))
    if height % step or width % step:
        raise Unsupported(f"This model takes images whose sides are multiples of {step}. Change {KEY}height and width.")
    grid = (1, height // vision.patch_size, width // vision.patch_size)
    numbers = channels(maker) * vision.temporal_patch_size * vision.patch_size**2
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


_FROM_CONFIG: dict[str, Callable[[InputMaker, int], Images]] = {
    **dict.fromkeys(("llava", "vipllava"), _llava),
    **dict.fromkeys(("idefics3", "smolvlm"), _idefics3),
    **dict.fromkeys(("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"), _qwen),
    "blip-2": _blip2,
    "gemma3": _per_tile(lambda config, patches: config.mm_tokens_per_image),
    "paligemma": _per_tile(lambda config, patches: patches),
}


def images_in_prompt(maker: InputMaker) -> Images:
    count = maker.asked("num_images") or 1
    inputs, start = _FROM_CONFIG.get(maker.config.model_type, _from_processor)(maker, count)
    if start:
        maker.shapes |= {"num_images": count, "image_tokens": len(start)}
    return inputs, start

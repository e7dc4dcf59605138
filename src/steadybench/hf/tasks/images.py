"""Inputs made of pixels. They are drawn at the size that the model sees, so no image library is needed."""

from typing import Any

from steadybench.core.errors import Unsupported
from steadybench.hf.tasks.inputs import KEY, InputMaker, Inputs

# These have one learned position for each patch, and stretch them to another size only when told to.
_FIXED_TYPES = ("vit", "deit", "vit_mae", "vit_msn", "clip_vision_model", "siglip_vision_model", "git_vision_model")
Size = tuple[int, int]


def vision_part(config: Any) -> Any:
    parts = (getattr(config, name, None) for name in ("vision_config", "encoder"))
    return next((part for part in parts if hasattr(part, "to_dict")), config)


def pair(size: Any) -> Size | None:
    """Height and width from any of the ways in which configs and processors write a size."""
    if isinstance(size, dict):
        edge = size.get("shortest_edge") or size.get("longest_edge")
        size = [size.get(name) or size.get(f"max_{name}") or edge for name in ("height", "width")]
    sides = list(size) if isinstance(size, list | tuple) else [size, size]
    return (sides[0], sides[1]) if len(sides) == 2 and all(isinstance(n, int) and n > 0 for n in sides) else None


def _processor_size(maker: InputMaker) -> Size | None:
    setting = maker.processors.setting
    cropped = setting("do_center_crop") is not False and pair(setting("crop_size"))
    return cropped or pair(setting("size"))


def image_size(maker: InputMaker, default: Size | None = None) -> Size:
    """What was asked for, else `default`, the processor's size, the config's, or 224."""
    part = vision_part(maker.config)
    own = pair(getattr(part, "image_size", None))
    scenario = maker.session.experiment.scenario
    call_kwargs = getattr(scenario, "generate_kwargs" if maker.new_tokens else "forward_kwargs", {})
    fixed = own if part.model_type in _FIXED_TYPES and not call_kwargs.get("interpolate_pos_encoding") else None
    height, width = maker.asked("height"), maker.asked("width")
    if not (height and width):
        usual = default or (None if maker.processors.chosen_by_user else fixed) or _processor_size(maker)
        usual = usual or own or (224, 224)
        height, width = height or usual[0], width or usual[1]
    if fixed and (height, width) != fixed:
        way = f", or add scenario.{'generate' if maker.new_tokens else 'forward'}_kwargs.interpolate_pos_encoding=true"
        raise Unsupported(
            f"This model takes images of {fixed[0]} × {fixed[1]} pixels, not {height} × {width}, because it has "
            f"learned a position for each patch. Set {KEY}height and width to that size"
            f"{way if maker.takes('interpolate_pos_encoding') else ''}."
        )
    maker.shapes |= {"height": height, "width": width}
    return height, width


def channels(maker: InputMaker) -> int:
    part = vision_part(maker.config)
    count = maker.fixed("num_channels", getattr(part, "num_channels", None) or getattr(part, "in_channels", None) or 3)
    if count == 3:
        del maker.shapes["num_channels"]  # colour goes without saying
    return count


def pixels(maker: InputMaker) -> Inputs:
    return {"pixel_values": maker.noise(maker.rows, channels(maker), *image_size(maker))}

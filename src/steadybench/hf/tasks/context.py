"""How many tokens a model can take."""

from typing import Any, Literal

# These number their positions from the pad token's id plus one, as RoBERTa does.
_OFFSET_TYPES = (
    *("camembert", "data2vec-text", "esm", "ibert", "layoutlmv3", "lilt", "longformer", "luke", "markuplm", "mpnet"),
    *("roberta", "roberta-prelayernorm", "xlm-roberta", "xlm-roberta-xl", "xmod"),
)
Side = Literal["encoder", "decoder"]


def text_part(config: Any, side: Side) -> Any:
    """The config of the part that reads the text (`encoder`) or writes it. In most models they are the same."""
    for name in (side, "text_config", "llm_config", "language_config"):
        part = getattr(config, name, None)
        if hasattr(part, "to_dict"):
            return text_part(part, side)
    return config


def context(config: Any, side: Side) -> int | None:
    """None for a model that states no limit, such as T5 or Mamba."""
    part = text_part(config, side)
    names = [f"max_{side}_position_embeddings", "max_position_embeddings", "max_seq_len"]
    if side == "decoder":
        names.insert(0, "max_target_positions")
    size: int = next(filter(None, (getattr(part, name, None) for name in names)), 0)
    if size <= 0:
        return None
    if part.model_type in _OFFSET_TYPES:
        return size - int(part.pad_token_id or 0) - 1
    rope = getattr(part, "rope_parameters", None) or {}
    if rope.get("rope_type") in ("linear", "dynamic", "yarn") and rope.get("factor"):
        return max(size, int(rope["factor"] * (rope.get("original_max_position_embeddings") or size)))
    return size

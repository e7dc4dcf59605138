"""Inputs made of tokens, and how many of them a model can take."""

from typing import Any, Literal

import numpy as np

from steadybench.core.errors import Unsupported
from steadybench.hf.tasks.inputs import KEY, Array, InputMaker, Inputs

SHORT, LONG = 32, 128  # default lengths: for a task that generates, and for any other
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


def _numbers(value: Any) -> list[int]:
    if isinstance(value, dict | list | tuple):
        return [number for item in (value.values() if isinstance(value, dict) else value) for number in _numbers(item)]
    return [value] if isinstance(value, int) else []


def _special_in(settings: dict[str, Any]) -> set[int]:
    found: set[int] = set()
    for name, value in settings.items():
        if str(name).endswith(("_token_id", "_token_ids", "_token_index", "_to_id")):
            found.update(_numbers(value))
        elif isinstance(value, dict):
            found |= _special_in(value)
    return found


def random_tokens(maker: InputMaker, side: Side, *shape: int) -> Array:
    """None of them is special to the config, the generation config or the tokenizer."""
    size = getattr(text_part(maker.config, side), "vocab_size", None)
    special = _special_in(maker.source.config.to_dict()) | _special_in(maker.source.generation_settings)
    if (tokenizer := maker.processors.tokenizer) is not None:
        size = min(size or len(tokenizer), len(tokenizer))
        special |= {*tokenizer.all_special_ids, *getattr(tokenizer, "added_tokens_decoder", ())}
    ordinary = np.ones(size or 0, dtype=bool)
    ordinary[[token for token in special if token is not None and 0 <= token < len(ordinary)]] = False
    if not ordinary.any():
        raise Unsupported(
            "No text can be made for this model: its config and tokenizer give no vocabulary, or one of special "
            "tokens alone. Set backend.task to a task without text, or backend.processor to its tokenizer."
        )
    drawn: Array = maker.random.choice(np.flatnonzero(ordinary), shape)
    return drawn


def pad_token(maker: InputMaker) -> int:
    """A token inside the vocabulary, since even a masked position is looked up."""
    part = text_part(maker.config, "encoder")
    named = [getattr(owner, "pad_token_id", None) for owner in (part, maker.config, maker.processors.tokenizer)]
    tokens = _numbers([*named, getattr(part, "eos_token_id", None)])
    return next((token for token in tokens if 0 <= token < getattr(part, "vocab_size", 0)), 0)


def fit(maker: InputMaker, key: str, side: Side, default: int, new_tokens: int = 0, image_tokens: int = 0) -> int:
    """The length under `key`, which shares the context with the new tokens and the images."""
    limit = context(maker.config, side)
    room = limit - new_tokens - image_tokens if limit else None
    length: int = maker.asked(key) or (default if room is None else max(1, min(default, room)))
    if room is not None and length > room:
        extra = f" plus {image_tokens} image tokens" if image_tokens else ""
        extra += f" plus scenario.new_tokens={new_tokens}" if new_tokens else ""
        fewer = "Use fewer or smaller images" if image_tokens >= new_tokens else "Generate fewer"
        step = "Shorten it" if room > 0 else fewer
        raise Unsupported(f"{KEY}{key}={length}{extra} is longer than the model's context of {limit} tokens. {step}.")
    maker.shapes[key] = length
    return length


def padded(maker: InputMaker, ids: Array, side: str = "right", shortest: int = 1) -> Inputs:
    """Each row keeps its first tokens, and at least `shortest` of them."""
    mask = maker.mask(len(ids), ids.shape[1], shortest)
    ids = np.where(mask, ids, pad_token(maker))
    side = maker.processors.given("padding_side") or side
    if side not in ("left", "right"):
        raise Unsupported(f"backend.processor_kwargs.padding_side={side} is not valid. Valid choices: left, right.")
    if side == "left":
        ids = np.stack([np.roll(row, -kept) for row, kept in zip(ids, mask.sum(axis=1), strict=True)])
        mask = mask[:, ::-1].copy()
    return {"input_ids": ids, "attention_mask": mask}


def tokens(maker: InputMaker, default: int = LONG, rows_each: int = 1) -> Inputs:
    length = fit(maker, "sequence_length", "encoder", default)
    return padded(maker, random_tokens(maker, "encoder", maker.rows * rows_each, length))


def prompt(maker: InputMaker) -> Inputs:
    """Padded on the left, so that every row's next token follows its last real one."""
    length = fit(maker, "sequence_length", "decoder", SHORT, maker.new_tokens)
    return padded(maker, random_tokens(maker, "decoder", maker.rows, length), "left")


def to_classify(maker: InputMaker) -> Inputs:
    """A head on a decoder reads each row's last token, which it finds by the pad token or the end token."""
    part = text_part(maker.config, "encoder")
    for config in (part, maker.config):
        if getattr(config, "pad_token_id", None) is None:
            config.pad_token_id = pad_token(maker)
    inputs = tokens(maker)
    if maker.config.is_encoder_decoder and (end := _numbers(getattr(part, "eos_token_id", None))):
        last = inputs["attention_mask"].cumsum(axis=1).argmax(axis=1)
        inputs["input_ids"][np.arange(maker.rows), last] = end[0]
    return inputs


def choices(maker: InputMaker) -> Inputs:
    count = maker.asked("num_choices") or 4
    inputs = tokens(maker, rows_each=count)
    maker.shapes["num_choices"] = count
    return {name: array.reshape(maker.rows, count, -1) for name, array in inputs.items()}


def target(maker: InputMaker, start_tokens: int = 1) -> Inputs:
    """What the decoder of an encoder-decoder is given. Under generate it starts by itself, from `start_tokens`."""
    if maker.new_tokens:
        limit = context(maker.config, "decoder")
        if limit and start_tokens + maker.new_tokens > limit:
            raise Unsupported(
                f"scenario.new_tokens={maker.new_tokens} is more than the model's decoder can hold: its context is "
                f"{limit} tokens, and its prompt takes {start_tokens}. Use at most {limit - start_tokens}."
            )
        return {}
    # Where the encoder reads no text, the decoder's is the only text, and `sequence_length` can mean nothing else.
    default = maker.shapes.get("sequence_length")
    key = "decoder_sequence_length"
    if not default and not maker.asked(key) and maker.asked("sequence_length"):
        key = "sequence_length"
    length = fit(maker, key, "decoder", default or SHORT)
    return {"decoder_input_ids": random_tokens(maker, "decoder", maker.rows, length)}


def source_and_target(maker: InputMaker) -> Inputs:
    return tokens(maker, SHORT) | target(maker)

"""Seeded random inputs that a model accepts, as NumPy arrays that any backend can take."""

from functools import cached_property
from typing import Any

import numpy as np
import transformers

from steadybench.config.shapes import InputShapes
from steadybench.errors import Unsupported
from steadybench.runtime.models.pretrained import Pretrained
from steadybench.session import Session

Inputs = dict[str, np.ndarray[Any, Any]]


class InputMaker:
    """`new_tokens` is 0 for a forward call. `shapes` collects the sizes that were really used."""

    def __init__(self, session: Session, source: Pretrained, asked: InputShapes, new_tokens: int) -> None:
        self._session = session
        self._source = source
        self._asked = asked
        self._new_tokens = new_tokens
        self._random = np.random.default_rng(session.experiment.backend.seed)
        self._config = source.config.get_text_config()
        self.shapes: dict[str, Any] = {"batch_size": asked.batch_size}
        self.processor_name: str | None = None

    @cached_property
    def _tokenizer(self) -> Any:
        backend = self._session.experiment.backend
        names = ("tokenizer.json", "tokenizer_config.json", "vocab.txt", "vocab.json", "spiece.model")
        if not backend.processor and not any(map(self._source.checkpoint.file, names)):
            return None
        self.processor_name = backend.processor or self._source.name
        inherited = {} if backend.processor else self._source.source_kwargs
        return transformers.AutoTokenizer.from_pretrained(self.processor_name, **inherited | backend.processor_kwargs)

    def _ordinary_tokens(self) -> np.ndarray[Any, Any]:
        size, special = self._config.vocab_size, set()
        for name, value in self._config.to_dict().items():
            if name.endswith("_token_id") and value is not None:
                special |= set(value) if isinstance(value, list) else {value}
        if self._tokenizer is not None:
            size = min(size, len(self._tokenizer))
            special |= {*self._tokenizer.all_special_ids, *self._tokenizer.added_tokens_decoder}
        return np.setdiff1d(np.arange(size), list(special))

    def _length(self, default: int) -> int:
        context = getattr(self._config, "max_position_embeddings", None)
        length = self._asked.sequence_length or max(1, min(default, (context or 10**9) - self._new_tokens))
        if context and length + self._new_tokens > context:
            extra = f" plus scenario.new_tokens={self._new_tokens}" if self._new_tokens else ""
            raise Unsupported(
                f"scenario.input_shapes.sequence_length={length}{extra} is longer than the model's context of "
                f"{context} tokens. Shorten it."
            )
        return length

    def text(self, default_length: int = 128, pad_left: bool = False) -> Inputs:
        rows, length = self._asked.batch_size, self._length(default_length)
        ids = self._random.choice(self._ordinary_tokens(), (rows, length))
        padded = min(length - 1, round(self._asked.padding * length))
        mask = np.ones_like(ids)
        mask[:, length - padded :] = 0
        mask = mask[:, ::-1].copy() if pad_left else mask
        self.shapes |= {"sequence_length": length, "padding": 1 - float(mask.mean())}
        pad = getattr(self._config, "pad_token_id", None) or 0
        return {"input_ids": np.where(mask, ids, pad), "attention_mask": mask}

    def prompt(self) -> Inputs:
        return self.text(32, pad_left=True)

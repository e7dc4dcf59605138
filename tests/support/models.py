"""Tiny models, built on the spot and saved to a folder."""

import shutil
from pathlib import Path

import torch
import transformers

from support import known_model

# They suit bitsandbytes on every CPU, and two-way tensor parallelism.
SIZES = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "vocab_size": 256,
    "max_position_embeddings": 128,
}


def save_llama(folder, **changes):
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES | changes)).save_pretrained(folder)
    return Path(folder)


def save_bert(folder, model_class=transformers.BertForSequenceClassification, **changes):
    torch.manual_seed(0)
    model_class(transformers.BertConfig(**SIZES | changes)).save_pretrained(folder)
    return Path(folder)


def save_known(folder, **settings):
    """Needs `backend.model_kwargs.trust_remote_code=true`. `model.overrides` can change any of its settings."""
    classes = {"AutoConfig": "known_model.KnownConfig", "AutoModelForCausalLM": "known_model.KnownForCausalLM"}
    config = known_model.KnownConfig(auto_map=classes, eos_token_id=2, pad_token_id=0, **settings)
    known_model.KnownForCausalLM(config).save_pretrained(folder)
    shutil.copy(known_model.__file__, folder)
    return Path(folder)

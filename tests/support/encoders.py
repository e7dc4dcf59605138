"""A tiny model of each type that BetterTransformer supports, and inputs for it."""

import torch
import transformers

_SIZES = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
_TEXT = _SIZES | {"intermediate_size": 128, "vocab_size": 256}
SETTINGS = {
    **dict.fromkeys(("bert", "roberta", "xlm-roberta", "camembert"), _TEXT),
    "electra": _TEXT | {"embedding_size": 32},
    "distilbert": _SIZES | {"hidden_dim": 128, "vocab_size": 256},
    "vit": _SIZES | {"intermediate_size": 128, "image_size": 32, "patch_size": 8},
}


def build(model_type, **changes):
    """Norms and biases are random too, so that one put in the wrong place shows in the output."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **SETTINGS[model_type] | changes)
    model = transformers.AutoModel.from_config(config, attn_implementation="eager").eval()
    with torch.no_grad():
        for weight in model.parameters():
            weight.add_(torch.randn_like(weight) * 0.1)
    return model


def inputs(model_type, lengths=(12, 5, 1, 8)):
    """The call's arguments, and which positions of its output are not padding."""
    if model_type == "vit":
        return {"pixel_values": torch.randn(2, 3, 32, 32)}, torch.ones(2, 17, dtype=torch.bool)
    real = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    return {"input_ids": torch.randint(5, 256, real.shape), "attention_mask": real.long()}, real

"""Rebuilding an encoder's layers as PyTorch's own `nn.TransformerEncoder`, whose fast path is one operator a layer."""

from typing import Any, NamedTuple

import torch
from torch import nn

from steadybench.hf.models.census import is_quantized


class Layout(NamedTuple):
    """Where a model type keeps the parts of a layer."""

    layers: str  # the list of layers, from the base model
    qkv: tuple[str, str, str]
    output: str
    linears: tuple[str, str]
    norms: tuple[str, str]
    activation: str = "hidden_act"  # its key in the config
    norm_first: bool = False


_BERT = Layout(
    "encoder.layer",
    ("attention.self.query", "attention.self.key", "attention.self.value"),
    "attention.output.dense",
    ("intermediate.dense", "output.dense"),
    ("attention.output.LayerNorm", "output.LayerNorm"),
)
LAYOUTS = {
    **dict.fromkeys(("bert", "roberta", "xlm-roberta", "camembert", "electra"), _BERT),
    "distilbert": Layout(
        "transformer.layer",
        ("attention.q_lin", "attention.k_lin", "attention.v_lin"),
        "attention.out_lin",
        ("ffn.lin1", "ffn.lin2"),
        ("sa_layer_norm", "output_layer_norm"),
        activation="activation",
    ),
    "vit": Layout(
        "layers",
        ("attention.q_proj", "attention.k_proj", "attention.v_proj"),
        "attention.o_proj",
        ("mlp.fc1", "mlp.fc2"),
        ("layernorm_before", "layernorm_after"),
        norm_first=True,
    ),
}


def obstacle(config: Any) -> str | None:
    """Why a model with this config has no fast path, if it has none."""
    layout = LAYOUTS.get(config.model_type)
    if layout is None:
        return f"it does not support {config.model_type} models, only {', '.join(LAYOUTS)}"
    if getattr(config, "is_decoder", False):
        return "this model is a decoder"
    if (activation := getattr(config, layout.activation)) not in ("gelu", "relu"):
        return f"the fused layers have gelu and relu, and this model uses {activation}"
    if config.num_attention_heads % 2:
        return f"the fused layers need an even number of heads, and this model has {config.num_attention_heads}"
    return None


class FusedEncoder(nn.Module):
    """Stands in the list of layers as its only member, so that padding is dropped once and put back once."""

    def __init__(self, layers: list[nn.TransformerEncoderLayer]) -> None:
        super().__init__()
        self.encoder = nn.TransformerEncoder(layers[0], 0, enable_nested_tensor=not layers[0].norm_first)
        self.encoder.layers, self.encoder.num_layers = nn.ModuleList(layers), len(layers)

    def forward(self, hidden_states: torch.Tensor, attention_mask: Any = None, *args: Any, **kwargs: Any) -> Any:
        # Eager attention's mask is additive, and has the same row for every query.
        padding = None if attention_mask is None else attention_mask[:, 0, 0] != 0
        if padding is not None and not padding.any():
            padding = None
        return self.encoder(hidden_states, src_key_padding_mask=padding)


def _fused_layer(layer: Any, layout: Layout, config: Any) -> nn.TransformerEncoderLayer:
    qkv = [layer.get_submodule(path) for path in layout.qkv]
    linears = [layer.get_submodule(path) for path in layout.linears]
    norms = [layer.get_submodule(path) for path in layout.norms]
    fused = nn.TransformerEncoderLayer(
        linears[0].in_features,
        config.num_attention_heads,
        linears[0].out_features,
        dropout=0.0,
        activation=getattr(config, layout.activation),
        layer_norm_eps=norms[0].eps,
        batch_first=True,
        norm_first=layout.norm_first,
        device="meta",
    )
    biases = [part.weight.new_zeros(part.out_features) if part.bias is None else part.bias for part in qkv]
    state = {
        "self_attn.in_proj_weight": torch.cat([part.weight for part in qkv]),
        "self_attn.in_proj_bias": torch.cat(biases),
    }
    names = ("self_attn.out_proj", "linear1", "linear2", "norm1", "norm2")
    for name, part in zip(names, (layer.get_submodule(layout.output), *linears, *norms), strict=True):
        state |= part.state_dict(prefix=f"{name}.")
    fused.load_state_dict(state, assign=True)  # checks every shape, and shares the tensors
    return fused


@torch.no_grad()
def fuse(model: Any) -> None:
    """Changes the model in its last step only, so a failure leaves it as it was."""
    layout = LAYOUTS[model.config.model_type]
    layers = model.base_model.get_submodule(layout.layers)
    if any(map(is_quantized, layers.parameters())):
        raise ValueError("the checkpoint is quantized")
    if len({weight.device for weight in layers.parameters()}) > 1 or any(w.is_meta for w in layers.parameters()):
        raise ValueError("the layers are offloaded, or are on several devices")
    fused = FusedEncoder([_fused_layer(layer, layout, model.config) for layer in layers])
    model.base_model.set_submodule(layout.layers, nn.ModuleList([fused]).eval())

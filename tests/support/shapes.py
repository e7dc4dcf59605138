"""Looking at models that have random weights."""

from contextlib import ExitStack

import torch

from steadybench.compose.composer import Composer
from steadybench.config.schema import locate
from steadybench.core.errors import Unsupported
from steadybench.measure.session import Session

TOKENS = torch.randint(3, 200, (2, 12), generator=torch.Generator().manual_seed(0))
WINDOWED = ("model=starcoder2_tiny", "model.sliding_window_size=4")
# Each asks for attention that transformers does not have. The large std makes attention far from uniform.
OWN_ATTENTION = {
    "interleaved": ("model=llama_tiny", "model.rope_interleaved=true", "model.initializer_range=0.2"),
    "mup": ("model=llama_tiny", "model.init_method.use_mup=true"),
    "global": (*WINDOWED, "model.global_attn_layers=[1]", "model.initializer_range=0.2"),
    "bare": (*WINDOWED, "model.use_rotary_embeddings=false", "model.scale_attn_weights=false"),
}


def source_of(*overrides):
    """A model's source, with no scenario around it. Its warnings are in `source._session.warnings`."""
    experiment = Composer().experiment(list(map(str, overrides)))
    if experiment.refusal:
        raise Unsupported(experiment.refusal)
    return locate(experiment.model.implementation)(Session(experiment, owns_process=False))


def build(*overrides, **loader):
    source = source_of(*overrides)
    return source.instantiate(source.model_class("AutoModelForCausalLM"), **loader)


@torch.no_grad()
def logits(model, tokens=TOKENS, **kwargs):
    return model(input_ids=tokens.to(model.device), **kwargs).logits


def odd_activations(model, call):
    """The layers with weights whose output is not finite, or is over a tenth zeros and denormals.

    A convolution may pass on the zeros of a ReLU, as it does in a trained model.
    """
    odd, seen = {}, []

    def watch(path):
        def look(module, arguments, output):
            if isinstance(output, torch.Tensor) and output.is_floating_point() and output.numel():
                seen.append(path)
                faint = (output.abs() < torch.finfo(output.dtype).tiny).float().mean().item()
                if isinstance(module, torch.nn.Conv2d) and output.any():
                    faint -= (output == 0).float().mean().item()
                if faint > 0.1 or not output.isfinite().all():
                    odd[path] = faint, output.abs().max().item()

        return look

    with ExitStack() as stack, torch.no_grad():
        for path, module in model.named_modules():
            if list(module.parameters(recurse=False)):
                stack.enter_context(module.register_forward_hook(watch(path)))
        call()
    assert seen
    return odd

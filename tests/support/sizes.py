"""Estimates made in this process, and the measured figures to hold them against."""

import torch
from torch.utils._pytree import tree_leaves

from steadybench.compose.composer import Composer
from steadybench.engines.pytorch import sizes
from steadybench.engines.pytorch.work import record_work
from steadybench.measure.session import Session
from steadybench.studies.plan import Estimate


def estimate_of(experiment):
    return Estimate(**sizes.estimate(Session(experiment), experiment.asked))


def estimate(*overrides):
    return estimate_of(Composer().experiment(["backend.device=cpu", *map(str, overrides)]))


def cache_bytes(scenario):
    """What the tensors of the cache hold after a real call."""
    caches = []

    def keep(module, args, output):
        if isinstance(output, dict):
            caches.extend(output[key] for key in ("past_key_values", "cache_params") if output.get(key) is not None)

    with torch.nn.modules.module.register_module_forward_hook(keep):
        scenario.call()
    if not caches:
        return 0
    parts = [getattr(caches[-1], name, None) for name in ("self_attention_cache", "cross_attention_cache")]
    layers = [layer for part in (parts if parts[0] is not None else caches[-1:]) for layer in part.layers]
    tensors = tree_leaves([vars(layer) for layer in layers])
    return sum(tensor.nbytes for tensor in tensors if isinstance(tensor, torch.Tensor) and tensor.dim() > 1)


def with_work(scenario):
    """The record of a started scenario, with its work counted."""
    scenario.measure()
    record = scenario.finish()
    record_work(scenario.engine, record)
    return record


def llama_flops(config, rows, tokens, logits, earlier=0):
    """The closed formula: two operations for each weight and token, and attention's two products."""
    width, head = config.hidden_size, config.hidden_size // config.num_attention_heads
    layer = 2 * width * (width + head * config.num_key_value_heads) + 3 * width * config.intermediate_size
    attention = 4 * tokens * (earlier + tokens) * width
    return rows * (config.num_hidden_layers * (2 * layer * tokens + attention) + 2 * logits * width * config.vocab_size)

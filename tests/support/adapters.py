"""Adapters as peft saves them, with weights that change the outputs."""

import peft
import torch
import transformers


def trained(base, config=None, model_class=transformers.AutoModelForCausalLM, seed=0, **loader):
    """The model with its adapter on, as it would be at the end of training."""
    model = model_class.from_pretrained(base, **loader) if not isinstance(base, torch.nn.Module) else base
    model = peft.get_peft_model(model, config or peft.LoraConfig(task_type="CAUSAL_LM", r=2))
    torch.manual_seed(seed)
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data += 0.2 * torch.randn_like(weight)
    return model.eval()


def logits(model, scenario):
    """Those of a model in peft's own hands, on a started scenario's inputs."""
    with torch.no_grad():
        return model(
            **{name: torch.from_numpy(array) for name, array in scenario.engine.workload.inputs.items()}
        ).logits

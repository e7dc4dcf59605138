import pytest
import torch
import transformers
from support import models


@pytest.fixture
def live(live):
    """With few calls, and without the memory pass."""
    return lambda *overrides: live("scenario.memory=false", "scenario.warmup_runs=0", *overrides)


@pytest.fixture(scope="session")
def gqa(tmp_path_factory):
    return f"backend.model={models.save_llama(tmp_path_factory.mktemp('gqa'), num_key_value_heads=2)}"


@pytest.fixture
def saved(tmp_path):
    """The override that chooses a tiny causal model of this type."""

    def save(model_type, dtype=torch.float32, **settings):
        config = transformers.AutoConfig.for_model(model_type, **models.SIZES | {"num_key_value_heads": 2} | settings)
        torch.manual_seed(0)
        transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).save_pretrained(tmp_path / model_type)
        return f"backend.model={tmp_path / model_type}"

    return save

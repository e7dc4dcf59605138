"""Models with random weights, on a GPU."""

import pytest
import torch
from support.shapes import OWN_ATTENTION, build, logits, odd_activations
from support.started import SHORT, effective

pytestmark = pytest.mark.gpu
CUDA = "backend.device=cuda"


@pytest.mark.parametrize("kind", OWN_ATTENTION)
@pytest.mark.parametrize("kernel", ["eager", "sdpa"])
def test_own_attention_gives_the_cpus_logits(kind, kernel):
    model = build(*OWN_ATTENTION[kind], attn_implementation=kernel, device_map={"": 0})
    torch.testing.assert_close(logits(model).cpu(), logits(build(*OWN_ATTENTION[kind])), atol=1e-2, rtol=1e-2)


def test_global_layers_with_the_static_cache_that_transformers_compiles(live):
    chosen = (CUDA, *OWN_ATTENTION["global"], *SHORT)
    expected = live(*chosen).call()
    assert torch.equal(live(*chosen, "backend.cache_implementation=static").call(), expected)


def test_the_7b_model_in_nf4_never_holds_its_16_bit_weights(live):
    held = torch.cuda.memory_allocated()
    scenario = live(CUDA, "model=llama", "quantization=bnb_nf4", *SHORT)
    assert torch.cuda.max_memory_allocated() - held < 6 * 2**30
    assert effective(scenario)["parameters"] == 6_738_415_616
    assert not odd_activations(scenario.engine.model, scenario.call)


def test_no_weights_holds_the_bytes_of_the_real_ones(on_gpu, wide):
    real = on_gpu(wide, "backend.torch_dtype=float16", *SHORT).engine.weight_bytes()
    scenario = on_gpu(wide, "backend.torch_dtype=float16", "backend.no_weights=true", *SHORT)
    assert scenario.engine.weight_bytes() == real and effective(scenario)["device"] == "cuda:0"
    assert not odd_activations(scenario.engine.model, scenario.call)

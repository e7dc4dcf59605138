"""The attention that transformers lacks, against what its plain models give by another road."""

import pytest
import torch
from support.shapes import OWN_ATTENTION, TOKENS, WINDOWED, build, logits
from support.started import SHORT, effective
from torch.testing import assert_close

CLOSE = {"atol": 1e-4, "rtol": 1e-4}
kernels = pytest.mark.parametrize("kernel", ["eager", "sdpa"])
kinds = pytest.mark.parametrize("kind", OWN_ATTENTION)


@kernels
def test_interleaved_rotation_equals_the_plain_one_on_reordered_weights(kernel):
    model = build(*OWN_ATTENTION["interleaved"], attn_implementation=kernel)
    plain = build(*OWN_ATTENTION["interleaved"], "model.rope_interleaved=false")
    for name, weight in plain.named_parameters():
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            weight.data = weight.view(-1, 8, 2, 64).transpose(1, 2).reshape(-1, 64)
    assert_close(logits(model), logits(plain), **CLOSE)


@kernels
@pytest.mark.parametrize(
    ("overrides", "scale"),
    [
        (OWN_ATTENTION["mup"], 1 / 16),
        (("model=starcoder2_tiny", "model.init_method.use_mup=true"), 1 / 16),
        (("model=starcoder2_tiny", "model.scale_attn_weights=false", "model.initializer_range=0.1"), 1),
    ],
)
@pytest.mark.slow
def test_a_scale_equals_the_plain_one_on_scaled_queries(kernel, overrides, scale):
    model, plain = build(*overrides, attn_implementation=kernel), build(overrides[0])
    plain.load_state_dict(model.state_dict())
    assert (logits(model) - logits(plain)).abs().max() > 0.01
    for layer in plain.model.layers:
        layer.self_attn.q_proj.weight.data *= scale * 16**0.5
    assert_close(logits(model), logits(plain), **CLOSE)


@kernels
def test_without_rotation_the_order_of_earlier_tokens_is_lost(kernel):
    shuffled = torch.cat([TOKENS[:, :-1].flip(1), TOKENS[:, -1:]], 1)
    for rotary in (True, False):
        keys = ("model.num_hidden_layers=1", "model.initializer_range=0.2", f"model.use_rotary_embeddings={rotary}")
        model = build("model=starcoder2_tiny", *keys, attn_implementation=kernel)
        assert torch.allclose(logits(model)[:, -1], logits(model, shuffled)[:, -1], **CLOSE) != rotary


@kernels
@pytest.mark.parametrize("layers", [[0], [1], [0, 1]])
@pytest.mark.slow
def test_a_global_layer_is_the_unwindowed_models_and_the_other_the_windowed_ones(kernel, layers):
    sharp = "model.initializer_range=0.2"
    model = build(*WINDOWED, sharp, f"model.global_attn_layers={layers}", attn_implementation=kernel)
    plain = build(WINDOWED[0], sharp, attn_implementation="eager")
    behind = torch.arange(12)[:, None] - torch.arange(12)
    for index, layer in enumerate(plain.model.layers):
        mask = torch.where((behind >= 0) & (behind < (12 if index in layers else 4)), 0.0, -torch.inf)
        layer.register_forward_pre_hook(
            lambda _, args, kwargs, mask=mask: (args, kwargs | {"attention_mask": mask}), with_kwargs=True
        )
    assert_close(logits(model), logits(plain), **CLOSE)


@kernels
@kinds
def test_each_cache_gives_the_logits_of_no_cache_on_a_padded_batch(kernel, kind):
    model = build(*OWN_ATTENTION[kind], attn_implementation=kernel)
    mask = torch.ones_like(TOKENS)
    mask[0, :5] = 0

    def steps(tokens=TOKENS, mask=mask, **settings):
        settings |= {"max_new_tokens": 3, "min_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
        return torch.stack(model.generate(tokens, attention_mask=mask, **settings).logits, 1)

    expected = steps(use_cache=False)
    assert_close(steps(), expected, **CLOSE)
    assert_close(steps(cache_implementation="static"), expected, **CLOSE)
    assert_close(steps(TOKENS[:1, 5:], mask[:1, 5:]), expected[:1], **CLOSE)


@kinds
def test_a_saved_model_keeps_its_attention_under_backend_model(kind, tmp_path):
    model = build(*OWN_ATTENTION[kind])
    model.save_pretrained(tmp_path)
    assert_close(logits(build(f"backend.model={tmp_path}")), logits(model))


def test_it_works_under_another_head_and_quantized_with_an_adapter(live):
    chosen = (*OWN_ATTENTION["global"], *SHORT)
    headless = live(*chosen, "backend.task=feature-extraction").engine.model
    windowed = live(*chosen, "backend.task=feature-extraction", "model.global_attn_layers=null").engine.model
    assert not torch.allclose(headless(TOKENS)[0], windowed(TOKENS)[0], atol=0.01)
    lora = ("backend.peft_type=LORA", "backend.peft_config.target_modules=[q_proj]")
    found = effective(live(*chosen, "quantization=bnb_nf4", *lora))
    assert (found["quantized_modules"], found["adapter_modules"], found["new_tokens"]) == (12, 2, 3)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["interleaved", "global"])
def test_it_compiles_without_a_break(live, kind):
    chosen = (*OWN_ATTENTION[kind], *SHORT)
    expected = live(*chosen).call()
    scenario = live(
        *chosen, "backend.torch_compile=true", "backend.torch_compile_config={backend:eager,fullgraph:true}"
    )
    assert torch.equal(scenario.call(), expected)
    assert effective(scenario)["compiled_graphs"] > 0

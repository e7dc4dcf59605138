"""Each key of `model=llama` and `model=starcoder2` changes the model as it says."""

from functools import cache

import pytest
import torch
from support.commands import QUICK
from support.shapes import TOKENS, build, logits, source_of
from support.started import SHORT, effective, said

from steadybench.config.llama import LlamaConfig
from steadybench.config.starcoder2 import Starcoder2Config
from steadybench.core.errors import Unsupported

LLAMA, STARCODER2 = "model=llama_tiny", "model=starcoder2_tiny"
SHARP = "model.initializer_range=0.2"
LLAMA3 = "{type:llama3,factor:8,low_freq_factor:1,high_freq_factor:4,original_max_position_embeddings:16}"
LONG = "{rope_type:longrope,factor:1,short_factor:[1,2,3,4,5,6,7,8],long_factor:[1,1,1,1,1,1,1,1]}"
PUBLISHED = {
    "llama": 6_738_415_616,
    "llama_2_7b": 6_738_415_616,
    "llama_2_13b": 13_015_864_320,
    "llama_2_70b": 68_976_648_192,
    "llama_3_8b": 8_030_261_248,
    "llama_3_70b": 70_553_706_496,
    "llama_3_1_8b": 8_030_261_248,
    "llama_3_1_70b": 70_553_706_496,
    "llama_3_1_405b": 405_853_388_800,
    "llama_3_2_1b": 1_235_814_400,
    "llama_3_2_3b": 3_212_749_824,
    "starcoder2_3b": 3_030_371_328,
    "starcoder2_7b": 7_173_923_840,
    "starcoder2_15b": 15_957_889_024,
}
# A setting, and the tensor whose shape shows it.
SHAPES = [
    *(
        (model, *case)
        for model in (LLAMA, STARCODER2)
        for case in [
            ("hidden_size=32", "model.embed_tokens.weight", (256, 32)),
            ("vocab_size=300", "lm_head.weight", (300, 64)),
            ("num_hidden_layers=3", "model.layers.2.self_attn.q_proj.weight", (64, 64)),
        ]
    ),
    (LLAMA, "intermediate_size=48", "model.layers.0.mlp.up_proj.weight", (48, 64)),
    (LLAMA, "num_attention_heads=8", "model.layers.0.self_attn.k_proj.weight", (16, 64)),
    (LLAMA, "num_key_value_heads=1", "model.layers.0.self_attn.k_proj.weight", (16, 64)),
    (LLAMA, "num_key_value_heads=null", "model.layers.0.self_attn.k_proj.weight", (64, 64)),
    (LLAMA, "attention_bias=true", "model.layers.0.self_attn.q_proj.bias", (64,)),
    (STARCODER2, "intermediate_size=48", "model.layers.0.mlp.c_fc.weight", (48, 64)),
    (STARCODER2, "hidden_size=32", "model.layers.0.mlp.c_fc.weight", (128, 32)),
    (STARCODER2, "num_attention_heads=8", "model.layers.0.self_attn.k_proj.weight", (8, 64)),
    (STARCODER2, "grouped_query=true num_kv_heads=2", "model.layers.0.self_attn.k_proj.weight", (32, 64)),
]
# Settings that leave every weight as it is, and change what is done with them.
OUTPUTS = [
    (LLAMA, "hidden_act=gelu"),
    (LLAMA, "rms_norm_eps=0.1"),
    (LLAMA, "rope_theta=50"),
    (LLAMA, "rope_interleaved=true"),
    (LLAMA, "rope_scaling={type:linear,factor:4}"),
    (LLAMA, "rope_scaling={rope_type:dynamic,factor:4} max_position_embeddings=8"),
    (LLAMA, "rope_scaling={rope_type:yarn,factor:4,original_max_position_embeddings:128}"),
    (LLAMA, f"rope_scaling={LLAMA3}"),
    (LLAMA, f"rope_scaling={LONG}"),
    (STARCODER2, "activation_function=relu"),
    (STARCODER2, "layer_norm_epsilon=0.1"),
    (STARCODER2, "rope_theta=50"),
    (STARCODER2, "sliding_window_size=3"),
    (STARCODER2, "use_rotary_embeddings=false"),
    (STARCODER2, "scale_attn_weights=false"),
]


def keys(settings):
    return [f"model.{setting}" for setting in settings.split()]


@cache
def plain(choice):
    return build(choice, SHARP)


def outline(*overrides):
    source = source_of(*overrides)
    with torch.device("meta"):
        return source.model_class("AutoModelForCausalLM")(source.config)


@pytest.mark.parametrize(("choice", "published"), PUBLISHED.items())
def test_a_preset_has_the_published_number_of_parameters(choice, published):
    source = source_of(f"model={choice}")
    assert source.name == choice
    layers, source.config.num_hidden_layers = source.config.num_hidden_layers, 1  # the layers are alike
    with torch.device("meta"):
        model = source.model_class("AutoModelForCausalLM")(source.config)
    each = sum(weight.numel() for weight in model.model.layers.parameters())
    assert model.num_parameters() + (layers - 1) * each == published


@pytest.mark.parametrize(("choice", "settings", "name", "shape"), SHAPES)
def test_a_size_shapes_its_tensor(choice, settings, name, shape):
    assert outline(choice, *keys(settings)).state_dict()[name].shape == shape
    assert getattr(plain(choice).state_dict().get(name), "shape", None) != shape


@pytest.mark.parametrize(("choice", "settings"), OUTPUTS)
@pytest.mark.slow
def test_a_setting_changes_the_logits_of_the_same_weights(choice, settings):
    model = build(choice, SHARP, *keys(settings))
    assert all(map(torch.equal, model.parameters(), plain(choice).parameters()))
    assert (logits(model) - logits(plain(choice))).abs().max() > 0.01


@pytest.mark.parametrize(("choice", "tied"), [(LLAMA, False), (STARCODER2, True)])
def test_tying(choice, tied):
    for model, expected in (plain(choice), tied), (build(choice, f"model.tie_word_embeddings={not tied}"), not tied):
        assert (model.lm_head.weight is model.model.embed_tokens.weight) == expected


@pytest.mark.parametrize("kept", [None, "attn_pdrop", "embd_pdrop", "resid_pdrop"])
@pytest.mark.parametrize("rotary", [True, False])
def test_each_dropout_acts_in_training_alone(kept, rotary):
    off = [f"model.{key}=0" for key in ("attn_pdrop", "embd_pdrop", "resid_pdrop") if key != kept]
    model = build(STARCODER2, f"model.use_rotary_embeddings={rotary}", *off)
    assert torch.equal(logits(model), logits(model.train())) == (kept is None)


@pytest.mark.parametrize("choice", [LLAMA, STARCODER2])
def test_the_context_and_the_special_tokens_reach_the_inputs(live, choice):
    with pytest.raises(Unsupported, match="context of 10 tokens"):
        live(choice, *SHORT, "model.max_position_embeddings=10")
    scenario = live(choice, *SHORT, *keys("vocab_size=4 bos_token_id=3 eos_token_id=[0,1]"))
    assert (scenario.engine.workload.inputs["input_ids"] == 2).all()
    assert scenario.engine.model.generation_config.eos_token_id == [0, 1]
    assert scenario.finish()["resolved"]["processor"] is None


def test_the_pad_token_pads_and_the_cache_can_be_turned_off(live):
    padded = "scenario.input_shapes={batch_size:2,padding:0.25}"
    scenario = live(LLAMA, *SHORT, padded, "model.pad_token_id=77", "model.use_cache=false")
    inputs = scenario.engine.workload.inputs
    assert set(inputs["input_ids"][inputs["attention_mask"] == 0]) == {77}
    assert effective(scenario)["cache"] is None
    assert effective(live(LLAMA, *SHORT))["cache"] == "dynamic"


def test_no_key_is_left_without_a_test():
    """A new key must show its effect here, or be listed with the file that shows it."""
    text = "".join(str(case) for case in (*SHAPES, *OUTPUTS))
    above = "tie_word_embeddings attn_pdrop embd_pdrop resid_pdrop bos_token_id eos_token_id pad_token_id use_cache"
    inits = "init_method initializer_range is_using_mup"
    attention = "global_attn_layers"
    rules = "name multi_query pretraining_tp use_position_embeddings is_llama_config is_starcoder2_config "
    rules += "attention_softmax_in_fp32 scale_attention_softmax_in_fp32"
    for key in {*LlamaConfig.key_names(), *Starcoder2Config.key_names()}:
        assert f"{key}=" in text or key in f"{above} {inits} {attention} {rules}".split(), key


def test_model_kwargs_reach_the_config_or_are_refused(live):
    scenario = live(LLAMA, "backend.task=text-classification", "backend.model_kwargs={num_labels:5,revision:v1}")
    assert scenario.call().logits.shape == (1, 5)
    assert "model_kwargs.revision does not apply" in said(scenario, "not_applicable")
    for key in ("hidden_size", "sliding_window", "nonsense"):
        with pytest.raises(Unsupported, match=f"backend.model_kwargs.{key} is"):
            build(STARCODER2, f"backend.model_kwargs.{key}=32")
    with pytest.raises(Unsupported, match=r"model.activation_function=gelo is not known.*gelu"):
        build(STARCODER2, "model.activation_function=gelo")


def test_the_seed_decides_the_weights_in_every_dtype():
    assert not torch.equal(logits(build(LLAMA, SHARP, "backend.seed=1")), logits(plain(LLAMA), TOKENS))
    halved = build(LLAMA, SHARP, dtype=torch.bfloat16)
    assert all(
        torch.equal(a, b.bfloat16()) for a, b in zip(halved.parameters(), plain(LLAMA).parameters(), strict=True)
    )


@pytest.mark.slow
def test_a_sweep_over_presets_and_keys_tells_them_apart_and_resumes(bench):
    sweep = ("-m", "model=llama_tiny,starcoder2_tiny", "model.num_hidden_layers=1,2", *QUICK, *SHORT, "resume=true")
    first = bench(*sweep)
    assert first.ok and "llama_tiny" in first.out and "starcoder2_tiny" in first.out
    assert len({result["effective"]["parameters"] for result in first.results}) == 4
    before = first.results
    assert bench(*sweep).results == before

"""What the config makes of an architecture's keys. No model is built."""

import textwrap

import pytest

from steadybench.compose.composer import Composer
from steadybench.core.errors import ConfigError

LLAMA, STARCODER2 = "model=llama", "model=starcoder2"
BLOCKS = {
    "llama": """
        _attn_implementation: flash_attention_2
        attention_bias: false
        hidden_size: 48
        is_llama_config: true
        num_attention_heads: 6
        num_hidden_layers: 5
        num_key_value_heads: null
        pad_token_id: null
        rms_norm_eps: 1.0e-05
        rope_scaling: null
        z_loss_enabled: false
        """,
    "starcoder2": """
        _attn_implementation: flash_attention_2
        global_attn_layers: null
        hidden_size: 48
        intermediate_size: null
        is_starcoder2_config: true
        num_attention_heads: 6
        num_hidden_layers: 5
        rope_theta: 100000
        sliding_window_size: 16
        """,
}


@pytest.fixture(scope="module")
def point():
    composer = Composer()
    return lambda choice, settings="", *rest: composer.experiment(
        [choice, *(f"model.{setting}" for setting in settings.split()), *rest]
    )


def notes(experiment):
    assert not experiment.refusal
    return "\n".join(notice["message"] for notice in experiment.notices)


@pytest.mark.parametrize(
    ("choice", "settings", "message"),
    [
        (LLAMA, "num_attention_heads=5", "num_attention_heads=5 does not divide model.hidden_size=4096"),
        (LLAMA, "num_key_value_heads=5", "num_key_value_heads=5 does not divide"),
        (LLAMA, "hidden_size=96", "heads of size 3"),
        (LLAMA, "pretraining_tp=2", "pretraining_tp=2 cannot be honoured"),
        (LLAMA, "pad_token_id=32000", "pad_token_id=32000 is outside"),
        (LLAMA, "rope_scaling={type:longrope,short_factor:[1],long_factor:[1]}", "short_factor has 1 numbers. Give 64"),
        (LLAMA, "init_method={std:0.1,use_mup:true}", "takes one key, and has std and use_mup"),
        (LLAMA, "is_using_mup=true", "is_using_mup is derived"),
        (LLAMA, "is_starcoder2_config=true", "choose model=starcoder2"),
        (LLAMA, "name_or_path=gpt2", "choose model=pretrained"),
        ("model=pretrained", "hidden_size=64", "choose model=llama or model=starcoder2"),
        (STARCODER2, "num_attention_heads=5", "does not divide"),
        (STARCODER2, "grouped_query=true", "needs model.num_kv_heads"),
        (STARCODER2, "grouped_query=true num_kv_heads=3", "num_kv_heads=3 does not divide"),
        (STARCODER2, "grouped_query=true num_kv_heads=2 multi_query=true", "exclude each other"),
        (STARCODER2, "global_attn_layers=[24]", "names layer 24"),
        (STARCODER2, "rope_theta=null", "needs model.rope_theta"),
        (STARCODER2, "use_position_embeddings=true", "use_position_embeddings=true cannot be honoured"),
        (STARCODER2, "attention_softmax_in_fp32=false", "model.attention_softmax_in_fp32=false cannot be"),
        (STARCODER2, "scale_attention_softmax_in_fp32=false", "model.scale_attention_softmax_in_fp32=false cannot be"),
        (STARCODER2, "scale_attn_weights=false init_method.use_mup=true", "Keep one"),
    ],
)
def test_a_combination_is_refused_by_name(point, choice, settings, message):
    assert message in point(choice, settings).refusal


@pytest.mark.parametrize(
    ("choice", "settings", "message"),
    [
        (LLAMA, "hidden_size=0", "must be 1 or more"),
        (LLAMA, "hiden_size=64", "hidden_size"),
        (LLAMA, "eos_token_id=[1,-1]", "0 or more"),
        (LLAMA, "is_llama_config=false", "can only be true"),
        (LLAMA, "init_method.use_mup=false", "can only be true"),
        (LLAMA, "init_method.std=0", "above 0"),
        (LLAMA, "rope_scaling={factor:2}", "needs one rope_type"),
        (LLAMA, "rope_scaling={type:linear}", "needs factor"),
        (LLAMA, "rope_scaling={type:linear,factor:0.5}", "factor is wrong"),
        (LLAMA, "rope_scaling={type:linear,factor:2,beta_fast:3}", "has no key beta_fast"),
        ("model=llama_3_2_1b", "rope_scaling.high_freq_factor=1", "above its low_freq_factor"),
        (STARCODER2, "attn_pdrop=1", "below 1"),
        (STARCODER2, "n_layer=2 num_hidden_layers=3", "another name for model.num_hidden_layers"),
    ],
)
def test_a_wrong_value_is_refused_by_name(point, choice, settings, message):
    with pytest.raises(ConfigError, match=message):
        point(choice, settings)


def test_other_groups_that_cannot_go_with_a_shape_are_refused(point):
    assert "names a checkpoint" in point(LLAMA, "", "backend.model=gpt2").refusal
    injected = ("backend.deepspeed_inference=true", "backend.deepspeed_inference_config.kernel_inject=true")
    assert "leave out model.rope_interleaved" in point(LLAMA, "rope_interleaved=true", *injected).refusal


@pytest.mark.parametrize(
    ("choice", "settings", "key"),
    [
        (LLAMA, "initializer_range=0.1 init_method.std=0.2", "initializer_range"),
        (STARCODER2, "num_kv_heads=4", "num_kv_heads"),
        (STARCODER2, "global_attn_layers=[0]", "global_attn_layers"),
        (STARCODER2, "use_rotary_embeddings=false rope_theta=5", "rope_theta"),
    ],
)
def test_a_key_that_does_not_apply_is_noted(point, choice, settings, key):
    assert f"model.{key} does not apply" in notes(point(choice, settings))


def test_derived_values_and_other_names(point):
    assert point(LLAMA, "num_attention_heads=8").model.num_key_value_heads == 8
    assert [point(LLAMA, init).model.is_using_mup for init in ("", "init_method.use_mup=true")] == [False, True]
    model = point(STARCODER2, "n_embed=64 n_head=2 n_layer=3 n_positions=9 global_attn_layers=null").model
    assert (model.hidden_size, model.num_attention_heads, model.num_hidden_layers) == (64, 2, 3)
    assert (model.n_embed, model.n_head, model.n_layer, model.n_positions, model.n_inner) == (64, 2, 3, 9, 256)
    assert model.multi_query and model.global_attn_layers == []


def test_a_stored_config_gives_the_same_point(point):
    for experiment in (point("model=llama_3_2_1b", "init_method.use_mup=true"), point("model=starcoder2_tiny")):
        assert experiment.point().startswith(experiment.model.name)
        assert type(experiment).from_dict(experiment.stored()).point() == experiment.point()


@pytest.mark.parametrize("name", BLOCKS)
@pytest.mark.parametrize(
    "lead",
    [
        "model:\n",
        "model:\n  init_method: {std: 0.025}\n  model_config:\n",
        "model_config:\n",
        "defaults: [steadybench, _self_, override model: NAME]\nmodel:\n  model_config:\n",
    ],
)
def test_a_nanotron_block_can_be_pasted(tmp_path, name, lead):
    block = textwrap.indent(textwrap.dedent(BLOCKS[name]), "    ")
    (tmp_path / "mine.yaml").write_text(lead.replace("NAME", name) + block)
    experiment = Composer(str(tmp_path / "mine.yaml")).experiment(["model.num_hidden_layers=32"])
    model = experiment.model
    assert (model.name, model.hidden_size, model.head_size, model.num_hidden_layers) == (name, 48, 8, 32)
    assert model.init_method.std == (0.025 if "std" in lead else None)
    assert "backend.attn_implementation chooses" in notes(experiment)

import logging
from types import SimpleNamespace

import pytest
import torch
from support import encoders, models
from support.started import effective, said

from steadybench.engines.pytorch import bettertransformer
from steadybench.engines.pytorch.bettertransformer import BetterTransformer

ON = "backend.to_bettertransformer=true"
PADDED = ("scenario.input_shapes.batch_size=2", "scenario.input_shapes.padding=0.5")


def check_against_the_original(model, inputs, real):
    with torch.no_grad():
        expected = model(**inputs).last_hidden_state
        bettertransformer.fuse(model)
        with torch.profiler.profile() as profile:
            found = model(**inputs).last_hidden_state
    assert sum(event.name == "aten::_transformer_encoder_layer_fwd" for event in profile.events()) == 2
    assert (found - expected)[real].abs().max() < 1e-4
    return found


@pytest.mark.parametrize("model_type", bettertransformer.LAYOUTS)
def test_every_supported_type_keeps_its_output(model_type):
    inputs, real = encoders.inputs(model_type)
    found = check_against_the_original(encoders.build(model_type), inputs, real)
    assert not found[~real].any()  # padding was never computed


@pytest.mark.parametrize("change", [lambda real: real.flip(1), torch.ones_like], ids=["left", "none"])
def test_other_padding_keeps_the_output(change):
    inputs, real = encoders.inputs("bert")
    real = change(real)
    check_against_the_original(encoders.build("bert"), inputs | {"attention_mask": real.long()}, real)


@pytest.mark.parametrize(("model_type", "changes"), [("vit", {"qkv_bias": False}), ("bert", {"hidden_act": "relu"})])
def test_variants_keep_their_output(model_type, changes):
    check_against_the_original(encoders.build(model_type, **changes), *encoders.inputs(model_type))


def test_the_option_swaps_the_layers_and_keeps_the_size(start, bert):
    plain = start(bert, *PADDED)
    logits, size, count = plain.call().logits, plain.engine.weight_bytes(), effective(plain)["parameters"]
    scenario = start(bert, *PADDED, ON)
    assert "BertLayer" not in str(scenario.engine.model)
    torch.testing.assert_close(scenario.call().logits, logits)
    expected = {"bettertransformer": True, "skips_padding": True, "attention": "eager", "parameters": count}
    assert expected.items() <= effective(scenario).items()
    assert scenario.engine.weight_bytes() == size


@pytest.mark.parametrize(
    ("changes", "option", "why"),
    [
        (None, ON, "does not support llama"),
        ({"num_attention_heads": 1}, ON, "even number of heads"),
        ({"hidden_act": "gelu_new"}, ON, "gelu_new"),
        ({}, "scenario.forward_kwargs.output_hidden_states=true", "output_hidden_states"),
    ],
)
def test_a_model_without_a_fast_path_runs_untouched(start, llama, tmp_path, changes, option, why):
    scenario = start(llama if changes is None else models.save_bert(tmp_path, **changes), ON, option)
    found = effective(scenario)
    assert (found["bettertransformer"], found["attention"]) == (False, "sdpa")
    assert why in said(scenario, "bettertransformer_off")


def test_mps_is_left_untouched(start, bert):
    scenario, loader = start(bert, ON), {}
    BetterTransformer(
        SimpleNamespace(**vars(scenario.engine) | {"config": scenario.engine.config, "device": torch.device("mps")})
    ).prepare(loader)
    assert not loader and "MPS" in said(scenario, "bettertransformer_off")


def test_a_failed_conversion_leaves_the_model_whole(start, bert, monkeypatch, caplog):
    expected = start(bert).call().logits
    monkeypatch.setitem(bettertransformer.LAYOUTS, "bert", bettertransformer.LAYOUTS["bert"]._replace(output="moved"))
    with caplog.at_level(logging.DEBUG, "steadybench"):
        scenario = start(bert, ON)
    torch.testing.assert_close(scenario.call().logits, expected)
    assert effective(scenario)["bettertransformer"] is False
    assert "conversion failed" in said(scenario, "bettertransformer_off")
    assert "Traceback" in caplog.text and "Traceback" not in said(scenario, "bettertransformer_off")


def test_swapped_layers_off_their_fast_path_do_not_count(start, bert, monkeypatch):
    monkeypatch.setattr(torch.backends.mha, "get_fastpath_enabled", lambda: False)
    scenario = start(bert, ON)
    assert effective(scenario)["bettertransformer"] is False
    assert "did not take their fast path" in said(scenario, "bettertransformer_off")

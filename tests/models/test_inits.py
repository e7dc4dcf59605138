"""The three initialisations."""

import math

import pytest
import torch
from safetensors.torch import load_file, save_file
from support.shapes import OWN_ATTENTION, build, logits, odd_activations, source_of
from support.started import SHORT, effective, said

from steadybench.core.errors import PointFailure, Unsupported

WIDE = ("model.hidden_size=256", "model.intermediate_size=1024", "model.num_hidden_layers=3", "model.vocab_size=64")
LLAMA, STARCODER2 = ("model=llama_tiny", *WIDE), ("model=starcoder2_tiny", *WIDE)


def check_stds(model, expected):
    """`expected` maps the name of each kind of matrix to its std. Norms are ones, and biases zeros."""
    seen = set()
    for name, weight in model.named_parameters():
        if weight.ndim == 1:
            assert (weight == name.endswith("weight")).all(), name
            continue
        seen.add(kind := name.split(".")[-2])
        assert weight.std().item() == pytest.approx(expected[kind], rel=0.03), name
        assert abs(weight.mean()) < 0.03 * expected[kind], name
        assert (weight.abs() < expected[kind]).float().mean().item() == pytest.approx(0.683, abs=0.015), name
    return seen


@pytest.mark.parametrize("choice", [LLAMA, STARCODER2])
@pytest.mark.parametrize(
    ("setting", "std"),
    [("init_method=null", 0.02), ("initializer_range=0.05", 0.05), ("init_method={std:0.025}", 0.025)],
)
def test_random_stds(choice, setting, std):
    expected = dict.fromkeys(("embed_tokens", "lm_head", "q_proj", "k_proj", "v_proj"), std)
    expected |= dict.fromkeys(("gate_proj", "up_proj", "c_fc"), std)
    expected |= dict.fromkeys(("o_proj", "down_proj", "c_proj"), std / math.sqrt(6))
    assert len(check_stds(build(*choice, f"model.{setting}"), expected)) >= 7


@pytest.mark.parametrize("choice", [LLAMA, STARCODER2])
def test_spectral_mup_stds(choice):
    """k and v alone would have a fan-out below their fan-in, and so a smaller std."""
    expected = dict.fromkeys(("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "c_fc"), 1 / 16)
    expected |= {"embed_tokens": 1, "lm_head": 0.5 / 16, "down_proj": 0.5 / 32, "c_proj": 0.5 / 32}
    assert len(check_stds(build(*choice, "model.init_method.use_mup=true"), expected)) >= 7


def test_spectral_mup_takes_gate_and_up_as_one():
    model = build(*LLAMA, "model.intermediate_size=64", "model.init_method.use_mup=true")
    assert model.model.layers[0].mlp.up_proj.weight.std().item() == pytest.approx(math.sqrt(128 / 256) / 16, rel=0.03)


@pytest.mark.parametrize("init", ["std=0.02", "use_mup=true"])
@pytest.mark.slow
def test_a_deep_model_stays_in_the_range_of_float16(init):
    sizes = ("model.num_hidden_layers=32", "model.hidden_size=256", "model.intermediate_size=512")
    model = build("model=llama_tiny", *sizes, f"model.init_method.{init}", dtype=torch.float16)
    assert not odd_activations(model, lambda: logits(model))


@pytest.mark.parametrize("chosen", [("model=llama_tiny",), ("model=starcoder2_tiny",), *OWN_ATTENTION.values()])
@pytest.mark.slow
def test_a_saved_model_is_read_back_with_the_same_logits(chosen, tmp_path):
    model = build(*chosen, "backend.seed=7")
    model.save_pretrained(tmp_path, max_shard_size="200KB")
    source = source_of(*chosen, "model.init_method.use_mup=null", f"model.init_method.path={tmp_path}")
    again = source.instantiate(source.model_class("AutoModelForCausalLM"))
    assert torch.equal(logits(again), logits(model))
    assert not source.session.warnings and not source.random_weights
    assert again.num_parameters() == model.num_parameters()


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    build("model=llama_tiny", dtype=torch.bfloat16).save_pretrained(folder)
    return folder


def test_a_checkpoint_keeps_its_dtype_and_can_be_quantized_or_left_unread(live, saved):
    chosen = ("model=llama_tiny", f"model.init_method.path={saved}", *SHORT)
    found = effective(live(*chosen))
    assert (found["dtype"], found["random_weights"]) == ("bfloat16", False)
    assert effective(live(*chosen, "quantization=bnb_nf4"))["quantized_modules"] == 14
    unread = live(*chosen, "backend.no_weights=true")
    assert effective(unread)["random_weights"] and "init_method.path does not apply" in said(unread, "not_applicable")


def test_what_a_checkpoint_has_beyond_the_keys_is_warned_of(live, saved):
    changes = ("model.num_hidden_layers=1", "model.rope_theta=500")
    scenario = live("model=llama_tiny", f"model.init_method.path={saved}", *changes, *SHORT)
    assert "9 tensors" in said(scenario, "unused_weights")
    assert "rope_parameters" in said(scenario, "checkpoint_differs")


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("num_hidden_layers=3", "has no tensor model.layers.2.self_attn.q_proj.weight"),
        (
            "intermediate_size=64",
            r"model.layers.0.mlp.gate_proj.weight .* \[128, 64\], and this model needs \[64, 64\]",
        ),
        ("tie_word_embeddings=true", "lm_head.weight .* differs from the embedding"),
        ("init_method.path=/no/such/folder", "is not a folder with safetensors files"),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_refused_by_name(saved, setting, message):
    with pytest.raises(Unsupported, match=message):
        build("model=llama_tiny", f"model.init_method.path={saved}", f"model.{setting}")


def test_bare_safetensors_files_are_enough_and_a_damaged_one_is_named(saved, tmp_path):
    chosen = ("model=llama_tiny", f"model.init_method.path={tmp_path}")
    tensors = load_file(saved / "model.safetensors")
    save_file(tensors, tmp_path / "mine.safetensors")
    assert torch.equal(build(*chosen).lm_head.weight, tensors["lm_head.weight"])
    before = source_of(*chosen).fingerprint()
    (tmp_path / "other.safetensors").write_bytes(b"cut short")
    assert source_of(*chosen).fingerprint() != before
    with pytest.raises(PointFailure, match=r"other\.safetensors is missing or damaged"):
        build(*chosen)

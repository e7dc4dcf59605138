"""On a CPU with AVX-512 BF16, bitsandbytes repacks 4-bit weights. The tests hold on both kinds of CPU."""

import sys

import pytest
import torch
import transformers
from support import models
from support.started import FORWARD, effective, said

from steadybench.config.pytorch import BNB_INTERNALS
from steadybench.engines.pytorch.bnb_internals import _library as bitsandbytes
from steadybench.hf.models import census

REPACKS = bitsandbytes.functional.has_avx512bf16()
NF4, INT8 = "quantization=bnb_nf4", "quantization=bnb_8bit"
IN_LAYERS = 2 * (4 * 64 * 64 + 3 * 64 * 128)  # the weights of the tiny Llama's 14 linear layers
TORCHAO = "backend.quantization_config.quant_method=torchao"


def quantized(scenario):
    model = scenario.engine.model
    return {path for path, module in model.named_modules() if module in census.quantized_modules(model)}


def near(found, expected):
    """Close to the unquantized output, and not the same."""
    return 1e-3 < (found.float() - expected).norm() / expected.norm() < 0.4


@pytest.fixture
def plain(start, llama):
    scenario = start(llama, FORWARD)
    return scenario.call().logits, effective(scenario)["parameters"]


@pytest.mark.parametrize(("choice", "name", "bits"), [("8bit", "int8", 8), ("4bit", "fp4", 4), ("nf4", "nf4", 4)])
def test_each_choice(start, llama, plain, choice, name, bits):
    scenario = start(llama, FORWARD, f"quantization=bnb_{choice}")
    assert near(scenario.call().logits, plain[0])
    expected = {"quantization": name, "quantized_modules": 14, "parameters": plain[1], "dtype": "float16"}
    assert expected.items() <= effective(scenario).items()
    packed = IN_LAYERS * bits // 8
    state = scenario.engine.weight_bytes() - packed - 2 * (plain[1] - IN_LAYERS)
    assert IN_LAYERS / 64 < state < packed / 5  # at least a scale for each block or row


def test_the_map_loads_what_the_group_loads(start, llama):
    expected = start(llama, FORWARD, NF4).call().logits
    settings = "backend.quantization_config={quant_method:bnb,load_in_4bit:true,bnb_4bit_quant_type:nf4}"
    assert torch.equal(start(llama, FORWARD, settings).call().logits, expected)


def test_the_threshold_changes_the_arithmetic(start, llama):
    old = ("backend.quantization_scheme=bnb", "backend.quantization_config.load_in_8bit=true")
    logits = []
    for options, threshold in (((INT8, "quantization.llm_int8_threshold=0.5"), 0.5), (old, 0)):
        scenario = start(llama, FORWARD, *options)
        logits.append(scenario.call().logits)
        assert effective(scenario)["llm_int8_threshold"] == threshold
    assert not torch.equal(*logits)
    assert "8-bit" in said(start(llama, NF4, "quantization.llm_int8_threshold=1"), "not_applicable")


def test_double_quantization_is_kept_or_reported_undone(start, llama):
    scenario = start(llama, NF4, "quantization.bnb_4bit_use_double_quant=true")
    state = scenario.engine.model.model.layers[0].mlp.up_proj.weight.quant_state
    assert state.original_nested if REPACKS else state.absmax.dtype == torch.uint8
    assert effective(scenario)["double_quant"] == (not REPACKS)
    assert bool(said(scenario, "double_quant_undone")) == REPACKS
    assert effective(start(llama, NF4))["double_quant"] is False


@pytest.mark.parametrize("name", ["float32", "float16", "bfloat16"])
def test_the_compute_dtype_is_also_that_of_the_rest(start, llama, name):
    scenario = start(llama, FORWARD, NF4, f"quantization.bnb_4bit_compute_dtype={name}")
    assert scenario.engine.model.model.layers[0].mlp.up_proj.compute_dtype == getattr(torch, name)
    found = effective(scenario)
    assert (found["dtype"], found["output_dtype"]) == (name, name)
    assert found["compute_dtype"] == ("bfloat16" if REPACKS else name)
    assert bool(said(scenario, "compute_dtype_differs")) == (REPACKS and name == "float32")


@pytest.mark.parametrize("group", ["backend", "quantization"])
def test_either_key_sets_the_dtype_of_the_rest(start, llama, group):
    assert start(llama, FORWARD, INT8, f"{group}.torch_dtype=bf16").call().logits.dtype == torch.bfloat16


@pytest.mark.parametrize("choice", [NF4, INT8])
def test_skipped_modules_and_the_head_stay_unquantized(start, llama, choice):
    paths = quantized(start(llama, choice, "quantization.skip_modules=[down_proj,layers.0.self_attn]"))
    assert len(paths) == 14 - 2 - 4
    assert not any("down_proj" in path or "0.self_attn" in path or "lm_head" in path for path in paths)


def test_a_name_skips_no_module_that_merely_starts_or_ends_alike(start, tmp_path):
    deep = models.save_llama(tmp_path / "deep", num_hidden_layers=11)
    assert len(quantized(start(deep, FORWARD, NF4, "quantization.skip_modules=[model.layers.1]"))) == 70
    config = transformers.DistilBertConfig(dim=64, hidden_dim=64, n_layers=1, n_heads=4, vocab_size=256)
    transformers.DistilBertForSequenceClassification(config).save_pretrained(tmp_path / "distil")
    for options in ((), ("quantization.skip_modules=[classifier]",)):
        paths = quantized(start(tmp_path / "distil", NF4, *options))
        assert "pre_classifier" in paths and "classifier" not in paths


@pytest.mark.parametrize("key", ["skip_modules", "keep_in_fp32_modules"])
def test_a_name_that_matches_nothing_is_refused(refusal, llama, key):
    assert f"quantization.{key}: no module is named proj" in refusal(llama, NF4, f"quantization.{key}=[proj]")


def test_modules_kept_in_float32_run_in_it(start, llama, plain):
    scenario = start(llama, FORWARD, NF4, "quantization.keep_in_fp32_modules=[mlp,down_proj,norm]")
    layer, seen = scenario.engine.model.model.layers[0], []
    layer.mlp.down_proj.register_forward_hook(lambda _, args, output: seen.append(output.dtype))
    logits = scenario.call().logits
    assert seen == [torch.float32] and logits.dtype == torch.float16 and near(logits, plain[0])
    assert len(quantized(scenario)) == 8


def test_keeping_the_head_in_float32_leaves_a_tied_embedding_alone(start, tmp_path):
    tied = models.save_llama(tmp_path, tie_word_embeddings=True)
    model = start(tied, NF4, "quantization.keep_in_fp32_modules=[lm_head]").engine.model
    assert (model.lm_head.weight.dtype, model.model.embed_tokens.weight.dtype) == (torch.float32, torch.float16)


def test_skipping_everything_is_a_warning(start, llama):
    scenario = start(llama, NF4, "quantization.skip_modules=[model]")
    assert effective(scenario)["quantized_modules"] == 0
    assert "No layer was quantized" in said(scenario, "nothing_quantized")


def test_sizes_that_cannot_be_repacked_run_all_the_same(start, tmp_path, monkeypatch):
    monkeypatch.setattr(bitsandbytes.nn.modules, "has_avx512bf16", lambda: True)
    odd = models.save_llama(tmp_path, hidden_size=48, intermediate_size=80)
    assert effective(start(odd, NF4))["compute_dtype"] == "float16"


def test_a_quantized_checkpoint_is_measured_as_it_is(start, refusal, llama, plain, tmp_path):
    config = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    model = transformers.AutoModelForCausalLM.from_pretrained(llama, quantization_config=config, device_map="cpu")
    model.save_pretrained(tmp_path)
    found = effective(start(tmp_path))
    assert (found["quantization"], found["quantized_modules"], found["parameters"]) == ("nf4", 14, plain[1])
    assert "quantized already" in refusal(tmp_path, INT8)


@pytest.mark.parametrize("name", ["int8_weight_only", "Int8DynamicActivationInt8WeightConfig"])
def test_torchao(start, llama, plain, name):
    pytest.importorskip("torchao")
    scenario = start(llama, FORWARD, TORCHAO, f"backend.quantization_config.quant_type={name}")
    assert near(scenario.call().logits, plain[0])
    expected = {"quantization": "torchao", "quantized_modules": 14, "parameters": plain[1], "dtype": "float32"}
    assert expected.items() <= effective(scenario).items()
    assert IN_LAYERS < scenario.engine.weight_bytes() - 4 * (plain[1] - IN_LAYERS) < 1.2 * IN_LAYERS


def test_torchao_takes_the_arguments_of_both_classes(start, refusal, llama):
    pytest.importorskip("torchao")
    int8 = (TORCHAO, "backend.quantization_config.quant_type=int8_weight_only")
    skip = "backend.quantization_config.modules_to_not_convert=[lm_head,model.layers.0]"
    assert len(quantized(start(llama, *int8, skip))) == 7
    grouped = start(llama, *int8, "backend.quantization_config.group_size=16").engine.weight_bytes()
    assert grouped > start(llama, *int8).engine.weight_bytes()
    assert "Did you mean group_size" in refusal(llama, *int8, "backend.quantization_config.groupsize=16")
    assert "Int8WeightOnlyConfig" in refusal(llama, TORCHAO)


@pytest.mark.parametrize(
    ("method", "module", "package"),
    [
        ("torchao", "torchao", "torchao"),
        ("quanto", "optimum.quanto", "optimum-quanto"),
        ("bnb", "bitsandbytes", "bitsandbytes"),
    ],
)
def test_a_missing_package_is_named(refusal, llama, monkeypatch, method, module, package):
    monkeypatch.setitem(sys.modules, module, None)
    if method == "bnb":
        monkeypatch.delitem(sys.modules, BNB_INTERNALS, raising=False)
    settings = f"backend.quantization_config={{quant_method:{method},load_in_8bit:true}}"
    assert f"pip install {package}" in refusal(llama, settings)


def test_a_method_that_is_unknown_or_cannot_run_is_refused(refusal, llama):
    assert "Did you mean torchao" in refusal(llama, "backend.quantization_config.quant_method=torchoa")
    assert "pre-quantized" in refusal(llama, "backend.quantization_config.quant_method=vptq")

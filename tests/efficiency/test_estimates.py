"""The plan's figures, held against those of the model once it is loaded and has run."""

import pytest
import torch
import transformers
from support import sizes, zoo

from steadybench.compose.composer import Composer
from steadybench.hf.models import census
from steadybench.studies.plan import Estimator

SHAPES = "scenario.input_shapes."
SHORT = ("scenario.new_tokens=4", f"{SHAPES}sequence_length=12")
slow = pytest.mark.slow


@pytest.fixture
def agree(live):
    def check(*overrides, cache_within=0):
        estimate, scenario = sizes.estimate(*overrides), live(*overrides)
        assert not estimate.unknown
        assert estimate.parameters == census.parameter_count(scenario.engine.model)
        assert estimate.weights == pytest.approx(scenario.engine.weight_bytes(), rel=0.01)
        assert estimate.cache == pytest.approx(sizes.cache_bytes(scenario), rel=cache_within)
        return estimate

    return check


@pytest.mark.parametrize(
    "overrides",
    [
        ["backend.torch_dtype=float32"],
        ["backend.torch_dtype=bfloat16"],
        ["quantization=bnb_8bit"],
        ["quantization=bnb_nf4"],
        ["quantization=bnb_nf4", "quantization.bnb_4bit_use_double_quant=true"],
        ["quantization=bnb_4bit", "quantization.skip_modules=[mlp]", "quantization.keep_in_fp32_modules=[o_proj]"],
        [f"{SHAPES}batch_size=2", "scenario.generate_kwargs.num_beams=3"],
        ["backend.cache_implementation=static"],
        ["scenario.method=forward"],
    ],
    ids=" ".join,
)
def test_weights_and_cache_match_the_measured_ones(agree, gqa, overrides):
    assert agree(gqa, *SHORT, *overrides).cache > 0


def test_the_default_llama_is_sized_without_being_built():
    estimate = sizes.estimate("model=llama", "backend.torch_dtype=bf16", f"{SHAPES}sequence_length=993")
    assert estimate.parameters == 6_738_415_616
    assert estimate.weights == pytest.approx(2 * 6_738_415_616, rel=1e-6)
    assert estimate.cache == 512 * 2**20  # half a MiB for each of 1,024 tokens


def test_the_dtype_is_the_checkpoints_and_tied_weights_count_once(agree, saved):
    estimate = agree(saved("llama", torch.bfloat16, tie_word_embeddings=True), *SHORT)
    assert estimate.weights == pytest.approx(2 * estimate.parameters, rel=0.01)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_a_sliding_window_caps_the_cache_of_its_own_layers(agree, cache):
    model = ("model=starcoder2_tiny", f"backend.cache_implementation={cache}", *SHORT)
    capped = agree(*model, "model.sliding_window_size=4", "model.global_attn_layers=[0]")
    assert capped.cache < sizes.estimate(*model).cache


def test_no_cache_is_estimated_where_none_is_kept(agree, gqa, bert):
    assert agree(gqa, *SHORT, "scenario.generate_kwargs.use_cache=false").cache == 0
    assert agree(f"backend.model={bert}").cache == 0


def test_repacking_for_a_cpu_halves_the_scales_and_undoes_double_quantization(live, gqa, monkeypatch):
    from bitsandbytes import functional

    overrides = (gqa, *SHORT, "quantization=bnb_nf4", "quantization.bnb_4bit_use_double_quant=true")
    model = live(*overrides).engine.model
    for layer in census.quantized_modules(model):
        weight = layer.weight
        if not getattr(weight.quant_state, "packing_format_for_cpu", False):
            weight.data, _ = functional._convert_weight_packed_for_cpu(weight.data, weight.quant_state)
    monkeypatch.setattr(functional, "has_avx512bf16", lambda: True)
    assert sizes.estimate(*overrides).weights == pytest.approx(census.weight_bytes(model), rel=0.01)


@pytest.mark.parametrize(
    ("class_name", "overrides"),
    [
        ("T5ForConditionalGeneration", ["backend.torch_dtype=fp16", "scenario.generate_kwargs.num_beams=2"]),
        pytest.param("BartForConditionalGeneration", ["scenario.method=forward"], marks=slow),
        pytest.param("GPT2LMHeadModel", ["quantization=bnb_8bit"], marks=slow),
        pytest.param("Speech2TextForConditionalGeneration", [], marks=slow),
        pytest.param("WhisperForConditionalGeneration", [], marks=slow),
        pytest.param("VisionEncoderDecoderModel", [], marks=slow),
        pytest.param("LlavaForConditionalGeneration", [], marks=slow),
        pytest.param("Gemma3ForConditionalGeneration", [], marks=slow),
        pytest.param("Qwen2VLForConditionalGeneration", [], marks=slow),
        pytest.param("Blip2ForConditionalGeneration", [], marks=slow),
        pytest.param("GitForCausalLM", [], marks=slow),
    ],
)
def test_other_kinds_of_model(agree, tmp_path, class_name, overrides):
    within = 0.05 * class_name.startswith("Whisper")  # its generate adds a few tokens to the prompt
    model = f"backend.model={zoo.save(tmp_path, class_name)}"
    assert agree(model, "scenario.new_tokens=3", *overrides, cache_within=within).cache > 0


@slow
def test_a_model_that_only_generate_can_start_has_weights_and_an_unknown_cache(tmp_path):
    estimate = sizes.estimate(f"backend.model={zoo.save(tmp_path, 'BlipForConditionalGeneration')}")
    assert estimate.weights and estimate.cache is None and "cannot be run" in estimate.unknown["cache"]


@slow
@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("mixtral", {"num_local_experts": 4}),
        ("mamba", {}),
        ("falcon", {"multi_query": True}),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}),
        ("deepseek_v3", {"num_key_value_heads": 4, "kv_lora_rank": 16, "q_lora_rank": 16}),
    ],
)
def test_other_kinds_of_cache(agree, saved, model_type, settings):
    assert agree(saved(model_type, **settings), *SHORT).cache > 0


@pytest.mark.parametrize(
    ("overrides", "figure", "words"),
    [
        (["backend.cache_implementation=quantized"], "cache", "quantized"),
        (["backend.quantization_config.quant_method=torchao"], "weights", "torchao"),
        (["quantization=bnb_nf4", "quantization.skip_modules=[mpl]"], "weights", "no module is named mpl"),
        ([f"{SHAPES}sequence_length=500"], "cache", "longer than the model's context"),
        (["launcher=torchrun", "backend.deepspeed_inference=true"], "weights", "DeepSpeed"),
    ],
)
def test_what_cannot_be_estimated_says_why_and_leaves_the_rest(gqa, overrides, figure, words):
    estimate = sizes.estimate(gqa, *overrides)
    assert getattr(estimate, figure) is None and words in estimate.unknown[figure]
    assert estimate.parameters == 106_816


def test_a_config_with_no_dtype_is_a_stated_assumption(saved, tmp_path):
    model = saved("llama")
    assert not sizes.estimate(model).caveats
    zoo.edit_json(tmp_path / "llama" / "config.json", dtype=None)
    assert "float32 is assumed" in sizes.estimate(model).caveats[0]


def test_the_users_own_code_is_not_run_for_an_estimate(tmp_path):
    (tmp_path / "mine.py").write_text("def make():\n    raise SystemExit\n")
    with Estimator() as estimator:
        found = estimator.estimate(Composer().experiment(["model=custom", f"model.factory={tmp_path}/mine.py:make"]))
    assert found.weights is None and "running your code" in found.unknown["weights"]


def test_a_checkpoints_hybrid_cache_is_sized_as_the_dynamic_one_that_it_is(live, saved, tmp_path):
    words = (saved("mistral", sliding_window=8), "scenario.new_tokens=2")
    transformers.GenerationConfig(cache_implementation="hybrid").save_pretrained(tmp_path / "mistral")
    assert sizes.estimate(*words).cache == sizes.cache_bytes(live(*words))

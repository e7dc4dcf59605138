"""The operations and bytes that are counted in a call."""

import pytest
import torch
from support import sizes, zoo

from steadybench.engines.pytorch import dynamo
from steadybench.engines.pytorch.work import WorkCounter

SHAPES = ("scenario.input_shapes.batch_size=2", "scenario.input_shapes.sequence_length=100")
FORWARD = (*SHAPES, "scenario.method=forward")
slow = pytest.mark.slow


def phases(scenario):
    record = sizes.with_work(scenario)
    assert "work" in record, record["unavailable"]
    return record["work"]["phases"]


@pytest.mark.parametrize(
    ("option", "dtype"),
    [
        ("backend.attn_implementation=sdpa", "float32"),
        ("backend.attn_implementation=eager", "float32"),
        ("backend.autocast_enabled=true", "bfloat16"),
        ("quantization=bnb_8bit", None),
        ("quantization=bnb_nf4", None),
    ],
)
def test_flops_agree_with_the_closed_formula(live, gqa, option, dtype):
    """At this length attention is nearly a quarter of the work."""
    scenario = live(gqa, *SHAPES, "scenario.new_tokens=2", option)
    work, config = sizes.with_work(scenario)["work"], scenario.engine.base.config
    assert work["phases"]["prefill"]["flops"] == pytest.approx(sizes.llama_flops(config, 2, 100, 1), rel=0.002)
    assert work["phases"]["decode"]["flops"] == pytest.approx(sizes.llama_flops(config, 2, 1, 1, 100), rel=0.002)
    assert dtype in (None, work["dtype"])


@pytest.mark.parametrize(("kept", "logits"), [(0, 100), (3, 3)])
def test_a_forward_call_counts_the_logits_that_it_keeps(live, gqa, kept, logits):
    scenario = live(gqa, *FORWARD, f"scenario.forward_kwargs.logits_to_keep={kept}")
    expected = sizes.llama_flops(scenario.engine.base.config, 2, 100, logits)
    assert phases(scenario)["forward"]["flops"] == pytest.approx(expected, rel=0.002)


@pytest.mark.parametrize("option", ["backend.cache_implementation=static", "quantization=bnb_8bit"])
def test_a_step_reads_its_rows_of_the_embedding_and_the_mean_cache(live, gqa, option):
    scenario = live(gqa, *SHAPES, "scenario.new_tokens=6", option)
    step, table = phases(scenario)["decode"], scenario.engine.base.get_input_embeddings().weight
    assert step["weight_bytes"] == pytest.approx(scenario.engine.weight_bytes() - table[2:].nbytes, rel=0.001)
    assert step["cache_bytes"] == sizes.cache_bytes(scenario) // 105 * 103  # the five steps see 101 to 105 tokens


def test_a_tied_embedding_is_read_once_and_a_window_caps_the_cache(live, saved):
    scenario = live(saved("mistral", tie_word_embeddings=True, sliding_window=8), *SHAPES, "scenario.new_tokens=3")
    step = phases(scenario)["decode"]
    assert step["weight_bytes"] == pytest.approx(scenario.engine.weight_bytes(), rel=0.001)
    assert step["cache_bytes"] == sizes.cache_bytes(scenario) // 7 * 8


@pytest.mark.parametrize("kind", ["grouped_mm", pytest.param("eager", marks=slow)])
def test_a_step_reads_only_the_experts_that_it_uses(live, saved, kind):
    model = saved("mixtral", num_local_experts=8, num_experts_per_tok=2, tie_word_embeddings=True)
    scenario = live(model, "scenario.new_tokens=2", f"backend.model_kwargs.experts_implementation={kind}")
    idle = 2 * 6 * 3 * 64 * 128 * 4  # layers, experts, matrices, their sides, bytes
    assert phases(scenario)["decode"]["weight_bytes"] == pytest.approx(scenario.engine.weight_bytes() - idle, rel=0.01)


def test_bettertransformer_counts_what_the_plain_encoder_does_less_its_padding(live, bert):
    plain = phases(live(f"backend.model={bert}", *SHAPES))["forward"]["flops"]
    fused = (f"backend.model={bert}", *SHAPES, "backend.to_bettertransformer=true")
    assert phases(live(*fused))["forward"]["flops"] == plain
    assert 0.3 * plain < phases(live(*fused, "scenario.input_shapes.padding=0.5"))["forward"]["flops"] < 0.5 * plain


@pytest.mark.slow
def test_a_compiled_model_is_counted_without_compiling_again(live, gqa):
    scenario = live(gqa, *FORWARD, "backend.torch_compile=true", "backend.torch_compile_config.backend=eager")
    before = dynamo.Tally.read()
    expected = sizes.llama_flops(scenario.engine.base.config, 2, 100, 100)
    assert phases(scenario)["forward"]["flops"] == pytest.approx(expected, rel=0.002)
    scenario.call()
    assert not before.since().graphs


def test_inference_mode_hides_nothing():
    with torch.inference_mode(), WorkCounter([]) as counting:
        torch.nn.functional.linear(torch.ones(3, 5), torch.ones(7, 5))
    assert counting.tally.flops.total() == 2 * 3 * 5 * 7 and not counting.obstacle


@slow
def test_torchaos_tensors_are_looked_into(live, gqa):
    pytest.importorskip("torchao")
    config = "backend.quantization_config={quant_method: torchao, quant_type: Int8WeightOnlyConfig}"
    scenario = live(gqa, *FORWARD, config)
    expected = sizes.llama_flops(scenario.engine.base.config, 2, 100, 100)
    assert phases(scenario)["forward"]["flops"] == pytest.approx(expected, rel=0.002)


@slow
@pytest.mark.parametrize(
    "class_name",
    [
        *("T5ForConditionalGeneration", "WhisperForConditionalGeneration", "BlipForConditionalGeneration"),
        *("LlavaForConditionalGeneration", "Qwen2VLForConditionalGeneration", "GitForCausalLM", "GPT2LMHeadModel"),
        *("ResNetForImageClassification", "DetrForObjectDetection", "YolosForObjectDetection", "CLIPModel"),
        *("Wav2Vec2ForCTC", "BertForMultipleChoice"),
    ],
)
def test_every_kind_of_task_is_counted(live, tmp_path, class_name):
    scenario = live(f"backend.model={zoo.save(tmp_path, class_name)}", "scenario.new_tokens=3")
    found = phases(scenario)
    assert list(found) == (["prefill", "decode"] if scenario.engine.task.generates else ["forward"])
    for name, phase in found.items():
        assert phase["flops"] > 0 and 0 < phase["weight_bytes"] <= scenario.engine.weight_bytes()
        assert (phase["cache_bytes"] > 0) == (name == "decode")


@torch.library.custom_op("steadybench_tests::mystery", mutates_args=())
def mystery(rows: torch.Tensor) -> torch.Tensor:
    return rows.clone()


def test_an_unknown_operator_gives_no_figure(live, gqa):
    scenario = live(gqa, *FORWARD)
    scenario.engine.base.model.norm.register_forward_hook(lambda module, args, output: mystery(output))
    record = sizes.with_work(scenario)
    assert "work" not in record and "steadybench_tests::mystery" in record["unavailable"]["efficiency.flops"]


def test_a_quantized_kernel_that_pytorch_cannot_see_gives_no_figure(live, gqa):
    scenario = live(gqa, *FORWARD, "quantization=bnb_nf4")
    scenario.engine.base.model.layers[0].self_attn.o_proj.forward = torch.zeros_like
    assert "kernel of its own" in sizes.with_work(scenario)["unavailable"]["efficiency.mfu"]


def test_one_token_has_prefill_and_no_decoding(live, gqa):
    record = sizes.with_work(live(gqa, "scenario.new_tokens=1"))
    assert list(record["work"]["phases"]) == ["prefill"]
    assert "no decoding step" in record["unavailable"]["efficiency.bandwidth"]

"""Counted work, probed limits, the plan's sizes and drift, on a GPU."""

import pytest
import torch
from support import readers, sizes

pytestmark = pytest.mark.gpu
SHAPES = "scenario.input_shapes={batch_size:8,sequence_length:512}"


@pytest.mark.parametrize("option", ["backend.torch_dtype=float16", "quantization=bnb_nf4", "quantization=bnb_8bit"])
def test_counts_and_sizes_match_their_formulas(on_gpu, wide, option):
    overrides = (SHAPES, "scenario.new_tokens=4", option)
    scenario = on_gpu(wide, *overrides)
    record, estimate = (
        sizes.with_work(scenario),
        sizes.estimate(f"backend.model={wide}", "backend.device=cuda", *overrides),
    )
    expected = sizes.llama_flops(scenario.engine.base.config, 8, 512, 1)
    assert "work" in record, record["unavailable"]
    assert record["work"]["phases"]["prefill"]["flops"] == pytest.approx(expected, rel=0.02)
    assert estimate.weights == pytest.approx(scenario.engine.weight_bytes(), rel=0.05)


@pytest.mark.parametrize(
    ("option", "dtype"),
    [
        ("backend.allow_tf32=false", "float32"),
        ("backend.allow_tf32=true", "tf32"),
        ("backend.autocast_enabled=true", "float16"),
    ],
)
def test_large_products_reach_a_good_share_of_the_probed_limit(bench_gpu, wide, option, dtype):
    """It holds in exclusive mode too: nvidia-smi -c EXCLUSIVE_PROCESS, with this test run alone."""
    if dtype == "tf32" and torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("this GPU has no TF32")
    result = bench_gpu(wide, SHAPES, "scenario.method=forward", option).ok
    assert result["trials"][0]["ranks"][0]["work"]["dtype"] == dtype
    assert 0.3 < result["metrics"]["efficiency.mfu"]["value"] <= 1


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_the_plans_peak_is_near_the_measured_one(bench_gpu, wide, attention):
    overrides = (SHAPES, "scenario.new_tokens=4", f"backend.attn_implementation={attention}")
    measured = bench_gpu(wide, *overrides).ok["metrics"]["memory.device_peak"]["value"]
    estimate = sizes.estimate(f"backend.model={wide}", "backend.device=cuda", *overrides)
    assert estimate.peak == pytest.approx(measured, rel=0.2)


def test_float16_drifts_a_little_from_the_cpus_float32(bench_gpu, tmp_path):
    folder = readers.save(tmp_path / "model", "LlamaForCausalLM")
    metrics = bench_gpu(folder, "backend.torch_dtype=float16", "scenario.drift=true").ok["metrics"]
    assert 0 < metrics["quality.kl"]["value"] < 0.01 and metrics["quality.agreement"]["value"] > 0.9

"""Sweeps, gates, ranks and other kinds of input, on CUDA."""

import json

import pytest
import torch
from support import zoo
from support.commands import QUICK, warning
from support.started import FORWARD

pytestmark = pytest.mark.gpu


def test_a_quantization_sweep_is_forked_although_bitsandbytes_starts_cuda(bench, llama):
    run = bench("-m", f"backend.model={llama}", *QUICK, "scenario.new_tokens=2", "quantization=bnb_nf4,none")
    assert run.ok
    seen = [[r["effective"][key] for key in ("device", "start_method", "quantized_modules")] for r in run.results]
    assert seen == [["cuda:0", "forkserver", 14], ["cuda:0", "forkserver", 0]]
    assert run.result["environment"]["gpus"][0]["name"] == torch.cuda.get_device_name()


def test_a_gate_catches_a_candidate_that_does_more(bench, wide, tmp_path):
    shapes = "scenario.input_shapes={batch_size:4,sequence_length:256}"
    candidate = "--candidate=scenario.input_shapes.batch_size=6"
    flags = ("--metric=forward.latency", "--metric=memory.working", "--budget=60", f"--json={tmp_path / 'v.json'}")
    run = bench("gate", f"backend.model={wide}", "backend.device=cuda", shapes, candidate, *flags)
    comparisons = json.loads((tmp_path / "v.json").read_text())["comparisons"]
    assert run.code == 1 and [found["verdict"] for found in comparisons] == ["regression"] * 2, run.out
    assert comparisons[1]["change"] == pytest.approx(0.5, abs=0.05)


def test_a_rank_runs_over_nccl(bench_gpu, llama):
    result = bench_gpu(llama, "launcher=torchrun", "launcher.nproc_per_node=1", "scenario.new_tokens=2").ok
    assert (result["effective"]["device"], result["metrics"]["generate.itl"]["count"]) == ("cuda:0", 2)


def test_another_process_on_the_gpu_is_noticed(bench_gpu, llama):
    torch.ones(1, device="cuda")  # this process is the other one
    assert warning(bench_gpu(llama, FORWARD, "launcher.device_isolation=true").ok, "device_shared")


@pytest.mark.parametrize(
    "class_name",
    [
        "T5ForConditionalGeneration",
        "WhisperForConditionalGeneration",
        "LlavaForConditionalGeneration",
        "ViTForImageClassification",
        "Wav2Vec2ForCTC",
    ],
)
def test_other_inputs_reach_the_gpu(on_gpu, tmp_path, class_name):
    scenario = on_gpu(zoo.save(tmp_path, class_name), "backend.torch_dtype=bf16", "scenario.new_tokens=3")
    effective = scenario.finish()["effective"]
    assert (effective["device"], effective["dtype"]) == ("cuda:0", "bfloat16")
    assert len(scenario.first_call.get("token_times", ())) == (3 if effective["method"] == "generate" else 0)

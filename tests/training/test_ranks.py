"""Two ranks, each with half a batch, learn what one process learns from all of it."""

import importlib.util

import pytest
from support import readers, trainees
from support.commands import QUICK, warning
from support.trials import losses, train

pytestmark = pytest.mark.slow
STRATEGIES = ["ddp", "fsdp", *["zero1", "zero2", "zero3"] * bool(importlib.util.find_spec("deepspeed"))]
RANKS = ("scenario=training", "launcher=torchrun", "backend.device=cpu", *QUICK)
BLOCKS = ("model=custom", f"model.factory={trainees.__file__}:blocks", "model.kwargs.width=512")
# A rank's weights, gradients and optimizer state, in whole models. ZeRO keeps master weights too.
HELD = {"ddp": [1, 1, 2], "fsdp": [0.5, 0.5, 1], "zero1": [1, 1, 1.5], "zero2": [1, 0.5, 1.5], "zero3": [0.5, 0.5, 1.5]}


def mean_losses(result):
    return [sum(each) / 2 for each in zip(*(rank["training"]["losses"] for rank in result["trials"][0]["ranks"]))]  # noqa: B905


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_strategy_learns_the_same_and_holds_its_share(bench, strategy):
    step = "scenario={optimizer_kwargs:{eps:0.01},learning_rate:0.1,gradient_accumulation_steps:2,max_grad_norm:0.01}"
    run = bench(*RANKS, *BLOCKS, step, "model.kwargs.by_rank=true", f"scenario.strategy={strategy}")
    result, alone = run.ok, train(*BLOCKS, step, "scenario.efficiency=true")
    assert mean_losses(result) == pytest.approx(losses(alone), rel=1e-3) and losses(alone)[-1] < 0.9 * losses(alone)[0]
    metrics, effective = result["metrics"], result["effective"]
    assert (effective["strategy"], effective["parameters"]) == (strategy, alone.effective["parameters"])
    held = [
        metrics[f"memory.{part}"]["value"] / 4 / effective["parameters"]
        for part in ("weights", "gradients", "optimizer")
    ]
    assert held == pytest.approx(HELD[strategy], rel=0.02)
    assert metrics["train.throughput"]["max"] == pytest.approx(4 * 2 * 2 / metrics["train.latency"]["min"])
    work = sum(rank["work"]["phases"]["train"]["flops"] for rank in result["trials"][0]["ranks"])
    assert work == alone.rank["work"]["phases"]["train"]["flops"]
    assert "batch 4 × 2 accumulated × 2 ranks = 16" in run.out and not warning(result, "replicas")


@pytest.mark.parametrize("strategy", [name for name in STRATEGIES if name != "zero1"])
def test_a_strategy_takes_adapters_checkpointing_and_16_bits(bench, llama, strategy):
    words = [f"backend.model={llama}", "backend={peft_type:lora,torch_dtype:bfloat16}"]
    words += ["scenario={gradient_checkpointing:true,learning_rate:0.01,optimizer:adamw_fused}"]
    result, alone = bench(*RANKS, *words, f"scenario.strategy={strategy}").ok, train(*words)
    assert mean_losses(result) == pytest.approx(losses(alone), rel=0.01)
    for key in ("trainable_parameters", "adapter_parameters", "checkpointed_modules", "dtype"):
        assert result["effective"][key] == alone.effective[key]
    assert result["metrics"]["efficiency.flops"]["value"]


def test_weights_without_a_gradient_need_the_option_that_the_refusal_names(bench):
    words = (*RANKS, *BLOCKS, "model.kwargs.spare=true", "scenario={memory:false,efficiency:false}")
    run = bench(*words)
    assert run.code == 2 and "Set scenario.strategy_kwargs.find_unused_parameters=true" in run.out + run.err
    assert bench(*words, "scenario.strategy_kwargs.find_unused_parameters=true").ok


def test_each_rank_gets_its_own_rows(bench, tmp_path):
    folder = readers.save(tmp_path / "model", "LlamaForCausalLM")
    path = readers.write(tmp_path / "rows.jsonl", [{"text": "the film " * (row + 1)} for row in range(4)])
    result = bench(*RANKS, f"backend.model={folder}", f"scenario.inputs={path}").ok
    first, second = (rank["calls"] for rank in result["trials"][0]["ranks"])
    assert [(call["rows"], call["tokens"]) for call in first] == [(2, 4 + 6), (2, 8 + 10)]
    assert all(ours["loss"] != theirs["loss"] for ours, theirs in zip(first, second, strict=True))

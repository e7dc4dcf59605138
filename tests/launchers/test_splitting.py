import importlib.util
import os
import sys

import psutil
import pytest
import torch
from support import models
from support.commands import QUICK, warning
from support.nodes import side_by_side, two_nodes

from steadybench.core.errors import PointFailure, Unsupported
from steadybench.engines.pytorch.parallel import DeepSpeed
from steadybench.system import memory

JOBS = "support.rank_jobs"
TP = ("launcher=torchrun", "backend.tp_plan=auto")
DEEPSPEED = "backend.deepspeed_inference=true"
needs_deepspeed = [pytest.mark.slow, pytest.mark.skipif(not importlib.util.find_spec("deepspeed"), reason="an extra")]


def deepspeed_test(test):
    return needs_deepspeed[0](needs_deepspeed[1](test))


@pytest.fixture(scope="module")
def wide_llama(tmp_path_factory):
    """DeepSpeed shares out a layer in grains of 64."""
    return models.save_llama(tmp_path_factory.mktemp("models") / "wide", hidden_size=128, intermediate_size=256)


def files_of(pids):
    return [name for name in os.listdir(memory.SHARED) if any(str(pid) in name for pid in pids)]


@pytest.mark.parametrize("split", [TP, pytest.param(("launcher=torchrun", DEEPSPEED), marks=needs_deepspeed)])
@pytest.mark.slow
def test_two_ranks_give_the_whole_models_output_from_part_of_its_weights(start, wide_llama, split):
    def observe(*overrides):
        with start(f"backend.model={wide_llama}", "scenario.new_tokens=4", *overrides) as worker:
            return [worker.ask(f"{JOBS}.{job}") for job in ("start", "logits", "tokens", "stored_bytes", "finish")]

    _, [logits], [tokens], [stored], [whole] = observe()
    before = set(os.listdir(memory.SHARED))
    seen, split_logits, split_tokens, split_stored, ranks = observe(*split)
    assert split_tokens == [tokens, tokens]
    torch.testing.assert_close(torch.tensor(split_logits), torch.tensor([logits, logits]), atol=1e-5, rtol=1e-4)
    assert max(split_stored) < 0.7 * stored
    for rank in ranks:
        assert rank["memory"]["memory.weights"][0] < 0.7 * whole["memory"]["memory.weights"][0]
        assert rank["effective"]["parameters"] == whole["effective"]["parameters"]
        assert rank["effective"]["sharded_modules"] >= 14
        assert rank["effective"]["deepspeed"] == (DEEPSPEED in split)
        assert rank["effective"]["dtype"] == "float32"
    assert (whole["effective"]["sharded_modules"], whole["effective"]["deepspeed"]) == (0, False)
    assert not any(psutil.pid_exists(rank["pid"]) for rank in seen)
    assert not [name for name in set(os.listdir(memory.SHARED)) - before if "deepspeed" in name]


def test_heads_that_do_not_divide_are_refused(bench, llama):
    outcome = bench(f"backend.model={llama}", "backend.device=cpu", *TP, "launcher.nproc_per_node=3")
    assert outcome.result["status"] == "unsupported"
    assert "Use 2 or 4 ranks" in outcome.result["error"]["message"]


def test_a_model_without_a_plan_is_refused(bench, bert):
    assert (
        "none for a bert model" in bench(f"backend.model={bert}", "backend.device=cpu", *TP).result["error"]["message"]
    )


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        (["backend.tp_plan=auto"], "launcher=torchrun"),
        ([*TP, "launcher.nproc_per_node=1"], "several ranks"),
        ([*TP, DEEPSPEED], "Keep one"),
        ([*TP, "quantization=bnb_nf4"], "cannot be combined with quantization"),
        ([*TP, "backend.device_map=auto"], "device_map"),
        ([DEEPSPEED, "backend.peft_type=LORA"], "peft_type"),
        ([DEEPSPEED, "backend.torch_dtype=fp32", "backend.deepspeed_inference_config.dtype=bf16"], "disagree"),
    ],
)
def test_what_cannot_work_is_refused(experiment, overrides, words):
    assert words in experiment("backend.model=any", *overrides).refusal


def test_engine_arguments_without_the_engine_are_noted(experiment):
    notices = experiment("backend.model=any", "backend.deepspeed_inference_config.dtype=bf16").notices
    assert "deepspeed_inference_config does not apply" in notices[0]["message"]


def test_a_missing_deepspeed_names_the_extra(live, llama, monkeypatch):
    monkeypatch.setitem(sys.modules, "deepspeed", None)
    with pytest.raises(Unsupported, match=r"\[deepspeed\]"):
        live(f"backend.model={llama}", DEEPSPEED)


def test_a_killed_workers_shared_memory_is_removed(start, known):
    with start(*known) as worker:
        (memory.SHARED / f"buffer_{memory.mark([worker.pid])}_0").touch()
        assert files_of([worker.pid])
        worker.close(gently=False)
    assert not files_of([worker.pid])


@deepspeed_test
def test_deepspeed_runs_one_rank_with_its_arguments(bench, llama):
    dtype = "backend.deepspeed_inference_config.dtype=bf16"
    result = bench(f"backend.model={llama}", "backend.device=cpu", *QUICK, DEEPSPEED, dtype).ok
    assert (result["effective"]["deepspeed"], result["effective"]["dtype"]) == (True, "bfloat16")
    assert result["metrics"]["generate.ttft"]["value"] > 0
    assert "none of its own kernels" in warning(result, "deepspeed_idle")


@deepspeed_test
@pytest.mark.parametrize(
    ("argument", "words"),
    [
        ("max_out_token=9", "Did you mean max_out_tokens"),
        ("max_out_tokens=many", "max_out_tokens is not valid"),
        ("tensor_parallel.tp_size=2", "launcher=torchrun"),
        ("mp_size=2", "launcher=torchrun"),
        ("kernel_inject=true", "needs a CUDA GPU"),
    ],
)
def test_deepspeed_refuses_arguments_that_cannot_work(live, llama, argument, words):
    with pytest.raises(Unsupported, match=words):
        live(f"backend.model={llama}", DEEPSPEED, f"backend.deepspeed_inference_config.{argument}")


@deepspeed_test
@pytest.mark.parametrize("method", ["forward", "generate"])
def test_deepspeeds_cuda_graph_applies_to_forward_alone(live, llama, monkeypatch, method):
    engine = live(f"backend.model={llama}", DEEPSPEED, f"scenario.method={method}").engine
    assert engine.effective()["deepspeed_cuda_graph"] is False
    monkeypatch.setattr(engine.session, "device", "cuda")
    monkeypatch.setattr(engine.config, "deepspeed_inference_config", {"enable_cuda_graph": True})
    step = DeepSpeed(engine)
    step.prepare({})
    noted = any("enable_cuda_graph does not apply" in notice["message"] for notice in engine.session.warnings)
    assert noted == (method == "generate") != step._arguments.get("enable_cuda_graph", False)


@deepspeed_test
def test_a_crashed_deepspeed_rank_leaves_nothing(start, wide_llama):
    worker = start(f"backend.model={wide_llama}", "scenario.new_tokens=2", "launcher=torchrun", DEEPSPEED)
    with pytest.raises(PointFailure, match=r"Rank 1: .*SIGSEGV"), worker:
        pids = [rank["pid"] for rank in worker.ask(f"{JOBS}.start")]
        assert any("deepspeed_allreduce" in region.path for region in psutil.Process(pids[0]).memory_maps())
        worker.ask(f"{JOBS}.fail_on", rank=1, fault="segfault")
    assert not files_of(pids) and not any(map(psutil.pid_exists, pids))


@deepspeed_test
def test_deepspeed_splits_over_two_nodes(start, wide_llama):
    def logits(worker):
        with worker:
            worker.ask(f"{JOBS}.start")
            return torch.tensor(worker.ask(f"{JOBS}.logits"))

    model = (f"backend.model={wide_llama}", "scenario.new_tokens=2")
    split = (*model, *two_nodes(), DEEPSPEED)
    for ranks in side_by_side(logits, start(*split), start(*split)):
        torch.testing.assert_close(ranks, logits(start(*model)).expand(2, -1, -1, -1), atol=1e-5, rtol=1e-4)

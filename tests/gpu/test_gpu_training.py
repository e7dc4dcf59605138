"""Training steps and energy, on a GPU."""

import importlib.util
import threading
import time
from statistics import fmean

import pytest
import torch
from support import sizes, trials
from support.trials import losses

from steadybench.scenarios.inference import Inference

pytestmark = pytest.mark.gpu
SHAPES = "scenario.input_shapes={batch_size:8,sequence_length:512}"
LORA = "backend.peft_type=lora"
STRATEGIES = ["ddp", "fsdp", *["zero1", "zero2", "zero3"] * bool(importlib.util.find_spec("deepspeed"))]


def train(folder, *overrides):
    return trials.train("backend.device=cuda", f"backend.model={folder}", SHAPES, *overrides)


def test_a_step_and_its_parts_are_timed_on_the_device(wide):
    """The host queues the work long before it is done, so its own clock would put all the time in the last part."""
    result = train(wide, "scenario={iterations:10,warmup_runs:3,efficiency:true}")
    model, inputs = result.engine.base, result.engine.workload.inputs
    inputs = {name: torch.from_numpy(array).cuda() for name, array in inputs.items()}
    optimizer, times = torch.optim.AdamW(model.parameters(), lr=5e-5), []
    for _ in range(10):
        torch.cuda.synchronize()
        start = time.perf_counter()
        model(**inputs, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    assert result.metrics["train.latency"]["min"] == pytest.approx(min(times), rel=0.05)
    assert 1.3 < result.value("train.backward_latency") / result.value("train.forward_latency") < 3
    flops = result.rank["work"]["phases"]["train"]["flops"]
    assert flops == pytest.approx(3 * sizes.llama_flops(model.config, 8, 512, 512), rel=0.02)


@pytest.mark.parametrize(
    "overrides",
    [
        ("scenario.optimizer=adamw_fused", "backend.autocast_enabled=true", "scenario.max_grad_norm=1"),
        ("backend.autocast_enabled=true", "backend.autocast_dtype=bfloat16", "scenario.gradient_checkpointing=true"),
        ("scenario.optimizer=adamw_8bit",),
        ("scenario.optimizer=paged_adamw_8bit",),
        ("backend.torch_compile=true",),
    ],
    ids=" ".join,
)
def test_an_option_learns_as_the_plain_step_does(llama, overrides):
    words = ("scenario.input_shapes.sequence_length=64", "scenario={learning_rate:0.001,memory:true}")
    result, plain = train(llama, *words, *overrides), train(llama, *words)
    assert result.value("train.last_loss") < result.value("train.first_loss") and result.value("memory.optimizer")
    assert result.value("train.last_loss") == pytest.approx(losses(plain)[-1], rel=0.05)


@pytest.mark.parametrize(
    "overrides",
    [(), (LORA, "scenario.gradient_checkpointing=true"), (LORA, "quantization=bnb_nf4")],
    ids=["full", "lora", "qlora"],
)
def test_the_plan_is_near_the_measured_sizes(bench_gpu, wide, overrides):
    metrics = bench_gpu(wide, "scenario=training", SHAPES, *overrides).ok["metrics"]
    plan = sizes.estimate("scenario=training", "backend.device=cuda", f"backend.model={wide}", SHAPES, *overrides)
    for part, metric in (("gradients", "gradients"), ("activations", "activations"), ("peak", "device_peak")):
        assert getattr(plan, part) == pytest.approx(metrics[f"memory.{metric}"]["value"], rel=0.2), part


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_strategy_runs_over_nccl_and_holds_its_share(bench_gpu, wide, strategy):
    ranks = min(2, torch.cuda.device_count())
    launcher = ("launcher=torchrun", f"launcher.nproc_per_node={ranks}", f"scenario.strategy={strategy}")
    result = bench_gpu(wide, "scenario=training", SHAPES, *launcher).ok
    assert result["metrics"]["train.last_loss"]["value"] == pytest.approx(losses(train(wide))[-1], rel=0.01)
    copies = {"ddp": 2, "fsdp": 2 / ranks}.get(strategy, 3 / ranks)
    whole = 4 * result["effective"]["parameters"]
    assert result["metrics"]["memory.optimizer"]["value"] == pytest.approx(copies * whole, rel=0.02)


def test_the_counter_of_energy_agrees_with_sampled_power(wide, monkeypatch):
    import pynvml

    pynvml.nvmlInit()
    handle = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{torch.cuda.get_device_properties(0).uuid}")
    watts, working, done, own = [], threading.Event(), threading.Event(), Inference.turn

    def turn(self, rounds):  # only the pass for energy takes turns
        working.set()
        try:
            return own(self, rounds)
        finally:
            working.clear()

    def sample():
        while not done.wait(0.05):
            watts.extend([pynvml.nvmlDeviceGetPowerUsage(handle) / 1000] * working.is_set())

    monkeypatch.setattr(Inference, "turn", turn)
    (sampler := threading.Thread(target=sample)).start()
    try:
        calls = "scenario={method:forward,energy:true,energy_duration:15,memory:false,efficiency:false}"
        result = trials.run("backend.device=cuda", f"backend.model={wide}", SHAPES, calls)
    finally:
        done.set()
        sampler.join()
        pynvml.nvmlShutdown()
    assert "energy" in result.rank, result.metrics["energy.total"]
    gpu, seconds = result.rank["energy"]["devices"][0], result.rank["energy"]["seconds"]
    assert gpu["joules"] / seconds == pytest.approx(fmean(watts), rel=0.1)  # the sampled power lags by a second
    assert 0 < gpu["idle_watts"] < gpu["joules"] / seconds

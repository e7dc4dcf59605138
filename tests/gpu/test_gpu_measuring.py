"""Times and memory on CUDA, against a bare loop and known allocations. Nothing here needs a network."""

import time
from statistics import median

import pytest
import torch
import transformers
from support.commands import QUICK
from support.started import FORWARD

from steadybench.engines.pytorch.base import CudaClock

pytestmark = pytest.mark.gpu
MIB = 2**20
LARGE = "scenario.input_shapes={batch_size:16,sequence_length:512}"


def bare(call):
    torch.cuda.synchronize()
    start = time.perf_counter()
    call()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def test_a_forward_call_takes_what_a_bare_loop_finds(bench_gpu, wide):
    result = bench_gpu(wide, FORWARD, LARGE, "scenario.warmup_runs=3", "scenario.iterations=10").ok
    model = transformers.AutoModelForCausalLM.from_pretrained(wide).cuda()
    ids = torch.randint(3, 256, (16, 512), device="cuda")
    with torch.no_grad():
        times = [bare(lambda: model(input_ids=ids, attention_mask=torch.ones_like(ids))) for _ in range(13)]
    assert result["metrics"]["forward.latency"]["value"] == pytest.approx(median(times[3:]), rel=0.2)
    assert result["effective"]["device_name"] == torch.cuda.get_device_name()


def test_marks_tell_when_the_gpu_got_there_and_the_host_does_not_wait():
    def work():
        torch.cuda._sleep(200_000_000)

    def three_steps():
        for _ in range(3):
            work()
            clock.mark()
        return torch.cuda.current_stream().query()

    step, clock = min(bare(work) for _ in range(4)), CudaClock([torch.device("cuda", 0)])
    for _ in range(2):  # the second call uses the first one's events again
        work()  # left in the queue by someone else, and no part of the call
        seconds, idle_on_return = clock.time(three_steps)
        assert not idle_on_return
        assert clock.marks() == pytest.approx([step, 2 * step, 3 * step], rel=0.2)
        assert seconds == pytest.approx(3 * step, rel=0.2)


def test_the_first_token_waits_for_the_prompt(on_gpu, wide):
    scenario = on_gpu(wide, LARGE, "scenario.new_tokens=8")
    prompt = median(bare(lambda: scenario.call(max_new_tokens=1, min_new_tokens=1)) for _ in range(3))
    calls = [scenario.loop.call() for _ in range(3)]
    assert median(call["token_times"][0] for call in calls) == pytest.approx(prompt, rel=0.25)
    for call in calls:
        times = call["token_times"]
        assert len(times) == 8 and times == sorted(times)
        assert 0.8 * call["latency"] < times[-1] < 1.01 * call["latency"]


def test_working_memory_is_a_known_allocation(on_gpu, llama):
    def spike(module, args):
        torch.ones(300 * MIB, dtype=torch.uint8, device="cuda")

    scenario = on_gpu(llama, FORWARD)
    held = torch.ones(500 * MIB, dtype=torch.uint8, device="cuda")
    scenario.engine.model.register_forward_pre_hook(spike)
    assert scenario.finish()["memory"]["memory.working"][0] == pytest.approx(300 * MIB, rel=0.02)
    del held


def test_working_memory_is_unavailable_under_cuda_graphs(bench_gpu, llama):
    options = ("backend.torch_compile=true", "backend.torch_compile_config.mode=reduce-overhead")
    metrics = bench_gpu(llama, FORWARD, *options, "scenario.warmup_runs=3").ok["metrics"]
    assert "CUDA graphs" in metrics["memory.working"]["unavailable"] and metrics["memory.device_reserved"]["value"] > 0


def test_device_memory_is_the_weights_and_the_call(bench_gpu, wide):
    result = bench_gpu(wide, FORWARD, LARGE, "backend.torch_dtype=bf16").ok
    weights, working, peak, reserved = (
        result["metrics"][f"memory.{name}"]["value"]
        for name in ("weights", "working", "device_peak", "device_reserved")
    )
    assert weights == pytest.approx(2 * result["effective"]["parameters"], rel=0.001)
    assert working > 2 * 16 * 512 * 4096 * 2  # the two wide activations of an MLP
    assert weights + working - 2 * MIB <= peak <= min(reserved, weights + working + 100 * MIB)


def test_a_point_that_does_not_fit_costs_only_itself(bench, wide):
    # Eager attention's scores alone are 64 MiB a row, so the large batch is beyond any GPU.
    shapes = ("scenario.input_shapes.sequence_length=1024", "scenario.input_shapes.batch_size=16384,1")
    run = bench("-m", f"backend.model={wide}", *QUICK, FORWARD, "backend.attn_implementation=eager", *shapes)
    assert run.code == 1
    assert [result["status"] for result in run.results] == ["out_of_memory", "ok"]
    assert "CUDA out of memory" in run.results[0]["error"]["message"]


@pytest.mark.parametrize(("method", "trials"), [("forkserver", 3), ("spawn", 1)])
def test_each_trial_starts_cuda_for_itself(bench_gpu, llama, method, trials):
    result = bench_gpu(llama, f"launcher.start_method={method}", f"scenario.trials={trials}", "backend.device_ids=0").ok
    assert (result["effective"]["device"], result["effective"]["start_method"]) == ("cuda:0", method)
    assert result["metrics"]["generate.itl"]["count"] == trials * 2 * 31

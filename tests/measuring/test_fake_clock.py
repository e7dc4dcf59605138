"""The arithmetic, on a clock that only the test moves."""

import itertools
from types import SimpleNamespace

import pytest
import torch
from support import records
from support.commands import warning

from steadybench.analysis import metrics
from steadybench.analysis.assemble import warnings_of
from steadybench.engines.pytorch.base import CudaClock
from steadybench.measure import loop as measure
from steadybench.measure.clocks import Clock


class Time:
    def __init__(self):
        self.seconds = 1000.0

    def __call__(self):
        return self.seconds

    def sleep(self, seconds):
        self.seconds += seconds


def loop_of(latencies):
    time, latencies = Time(), iter(latencies)
    clock = Clock(time)
    # Drawing progress is slow here, to show that none of it is timed.
    return measure.Loop(
        lambda: {"latency": clock.time(lambda: time.sleep(next(latencies)))[0]}, lambda event: time.sleep(7), now=time
    )


def test_a_generate_call_gives_every_metric():
    time = Time()
    clock = Clock(time)

    def generate():
        for seconds in (0.5, 0.125, 0.125, 0.125, 0.125):
            time.sleep(seconds)
            clock.mark()
        time.sleep(0.25)

    calls = []
    for _ in range(3):
        latency, _ = clock.time(generate)
        calls.append({"latency": latency, "new_tokens": 5, "sequences": 2, "token_times": clock.marks()})
        time.sleep(60)
    found = metrics.of_point([records.trial(records.rank(calls))])
    assert {name: (metric["value"], metric["count"]) for name, metric in found.items()} == {
        "generate.latency": (1.25, 3),
        "generate.ttft": (0.5, 3),
        "generate.itl": (0.125, 12),
        "generate.throughput": (8.0, 3),
        "decode.throughput": (16.0, 3),
        "load.latency": (0.5, 1),
        "first_call.latency": (9.0, 1),
    }


def test_the_cuda_clock_waits_for_the_device_but_not_at_each_token(monkeypatch):
    host, gpu, waits = Time(), Time(), []

    class Event:
        def __init__(self, enable_timing):
            assert enable_timing

        def record(self, stream):
            self.at = max(gpu(), host())

        def elapsed_time(self, other):
            return 1000 * (other.at - self.at)

    def synchronize(device):
        waits.append(device)
        host.seconds = gpu.seconds = max(host(), gpu())

    fake = SimpleNamespace(Event=Event, synchronize=synchronize, current_stream=lambda device: None)
    monkeypatch.setattr(torch, "cuda", fake)
    clock = CudaClock([torch.device("cuda", 0)])
    clock.now = host

    def generate():
        for seconds in (2, 1, 1):
            gpu.sleep(seconds)  # queued, while the host runs ahead
            clock.mark()

    for _ in range(2):
        gpu.sleep(50)  # earlier work that is still running
        assert clock.time(generate)[0] == 4
        assert clock.marks() == [2, 3, 4]
    assert len(waits) == 4


@pytest.mark.parametrize(("iterations", "duration", "calls"), [(10, 0, 10), (3, 2, 8), (12, 2, 12)])
def test_iterations_and_duration_are_both_minimums(iterations, duration, calls):
    assert loop_of(itertools.repeat(0.25)).measure(iterations, duration) == [{"latency": 0.25}] * calls


def test_warm_up_outlasts_a_slow_start():
    times, steady = loop_of(0.05 + 0.5 * 0.7**call for call in itertools.count()).warm_up("auto", first_call=3.0)
    assert steady and times[-1] < 0.051 and len(times) < 40


def test_warm_up_of_long_calls_is_short():
    assert loop_of(itertools.repeat(8.0)).warm_up("auto", first_call=20.0) == ([8.0, 8.0], True)


def test_warm_up_gives_up_and_says_so():
    times, steady = loop_of(0.05 * 1.03**call for call in itertools.count()).warm_up("auto", first_call=0.05)
    assert steady is False
    assert sum(times[:-1]) < measure.WARMUP_SECONDS <= sum(times)
    assert "scenario.warmup_runs" in warning(warned([1.0], steady=steady, warmup=times), "unsteady")


def test_a_fixed_warm_up_claims_nothing():
    assert loop_of(itertools.repeat(1.0)).warm_up(4, first_call=1.0) == ([1.0] * 4, None)


def test_the_interval_is_over_processes_and_not_over_calls():
    trials = [records.trial(records.rank([level] * 500)) for level in (1.0, 1.2, 0.9)]
    latency = metrics.of_point(trials)["forward.latency"]
    assert (latency["value"], latency["count"], latency["trial_values"]) == (1.0, 1500, [1.0, 1.2, 0.9])
    assert latency["interval"] == pytest.approx([0.714, 1.474], abs=0.002)
    assert "interval" not in metrics.of_point(trials[:1])["forward.latency"]


def test_a_call_is_as_slow_as_its_slowest_rank():
    first = records.rank([1.0, 5.0, 1.0], memory={"memory.peak": [10]})
    second = records.rank([3.0, 1.0, 2.0], memory={"memory.peak": [30]})
    found = metrics.compute([[first, second]])
    assert (found["forward.latency"]["value"], found["memory.peak"]["value"]) == (3.0, 30)


def warned(latencies, **changes):
    return {"warnings": warnings_of([records.trial(records.rank(latencies, **changes))], [], None)}


def cpu(**changes):
    return {"cores": 2, "wall": 10.0, "own": 12.0, "busy": 12.2, "stolen": 0.0, "throttled": 0.0, **changes}


@pytest.mark.parametrize(
    ("latencies", "changes", "code", "words"),
    [
        ([1.0] * 10 + [1.5] * 10, {}, "timing_drift", "50% longer"),
        ([1.5] * 10 + [1.0] * 10, {}, "timing_drift", "scenario.warmup_runs"),
        ([1.0] * 9 + [4.0] + [1.0] * 10, {}, "outliers", "1 of 20 calls"),
        ([1.0] * 20, {"cpu": cpu(busy=20.0)}, "busy", "0.8 of the 2 cores"),
        ([1.0] * 20, {"cpu": cpu(stolen=5.0)}, "busy", "0.5 of the 2 cores"),
        ([1.0] * 20, {"cpu": cpu(throttled=3.0)}, "throttled", "intra_op_num_threads"),
    ],
)
def test_each_doubt_has_its_warning(latencies, changes, code, words):
    result = warned(latencies, **changes)
    assert [notice["code"] for notice in result["warnings"]] == [code]
    assert words in warning(result, code)


def test_a_quiet_run_has_no_warning():
    assert warned([1.0, 1.01, 0.99] * 7, cpu=cpu())["warnings"] == []
    assert warned([1.0] * 20, cpu=cpu(cores=64, busy=22.0))["warnings"] == []  # one busy core among many idle ones


def test_outliers_are_kept():
    latency = metrics.compute([[records.rank([1.0] * 9 + [91.0])]])["forward.latency"]
    assert (latency["value"], latency["mean"], latency["max"]) == (1.0, 10.0, 91.0)

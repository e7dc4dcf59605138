"""The probe of the machine's limits, and the shares of them."""

import json
import time

import pytest
import torch
from support import records, sizes

from steadybench.analysis import efficiency
from steadybench.engines.pytorch.efficiency import ceilings as limits
from steadybench.engines.pytorch.efficiency import probe
from steadybench.measure.session import Session
from steadybench.views import document, point

CALL = {"latency": 4.0, "new_tokens": 5, "sequences": 1, "token_times": [2.0, 2.5, 3.0, 3.5, 4.0]}


def result_with(tmp_path, flops, bandwidth):
    """Prefill takes 2 s and a step 0.5 s."""
    phases = {
        "prefill": {"flops": 100e9, "weight_bytes": 4e9, "cache_bytes": 0},
        "decode": {"flops": 2e9, "weight_bytes": 4e9, "cache_bytes": 1e9},
    }
    work = {"phases": phases, "dtype": "float32", "limits": {"flops": flops, "bandwidth": bandwidth, "busy": False}}
    return records.save(tmp_path, [records.trial(records.rank([CALL] * 3, work=work))], scenario={"new_tokens": 5})


def test_a_share_is_the_work_over_its_time_over_the_limit(tmp_path):
    result = result_with(tmp_path, 100e9, 40e9)
    values = [result.value(f"efficiency.{name}") for name in ("flops", "mfu", "bandwidth", "mbu")]
    assert values == [50e9, 0.5, 10e9, 0.25]
    assert efficiency.bounds(result) == {"prefill": "compute", "decode": "memory"}
    text = document.plain(point.describe(result))
    assert "50% MFU" in text and "25% MBU" in text and "In decode neither limit is near" in text
    assert not result.warnings


def test_a_share_above_the_limit_is_explained(tmp_path):
    (warning,) = result_with(tmp_path, 100e9, 8e9).warnings
    assert warning["code"] == "above_limit" and "MBU is 125%" in warning["message"]


@pytest.fixture
def probes(monkeypatch, tmp_path):
    """The calls of a stand-in probe, on a machine with no cache. `busy` makes it report a busy machine."""

    class Calls(list):
        busy = False

    def measure(session, **arguments):
        calls.append(arguments)
        return {"flops": 1e9 * len(calls), "bandwidth": 1e9, "busy": calls.busy}

    calls = Calls()
    monkeypatch.setenv("STEADYBENCH_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(probe, "measure", measure)
    monkeypatch.setattr(probe, "cache_bytes", lambda device: 0)
    return calls


def test_limits_are_probed_once_for_each_dtype_and_thread_count(live, gqa, probes):
    chosen = [("float32", 1), ("float32", 1), ("bfloat16", 1), ("float32", 2), ("bfloat16", 1)]
    for dtype, threads in chosen:
        scenario = live(
            gqa, f"backend.torch_dtype={dtype}", f"backend.intra_op_num_threads={threads}", "scenario.new_tokens=2"
        )
        found = sizes.with_work(scenario)["work"]["limits"]
    assert [(call["dtype"], call["threads"]) for call in probes] == list(dict.fromkeys(chosen))
    assert found["flops"] == 2e9


def test_a_probe_of_a_busy_machine_is_repeated_later_and_the_best_counts(live, gqa, probes, monkeypatch):
    def found():
        return limits.limits(scenario.session, torch.device("cpu"), "float32", False, records.ENVIRONMENT)

    scenario, now, probes.busy = live(gqa, "scenario.new_tokens=2"), time.time(), True
    assert found()["busy"] and found()["flops"] == 1e9
    probes.busy = False
    monkeypatch.setattr(time, "time", lambda: now + 3600)
    assert found() == found() == {"flops": 2e9, "bandwidth": 1e9, "busy": False}


def test_a_model_that_fits_in_the_cache_gets_rates_and_no_share(live, gqa, probes, monkeypatch):
    monkeypatch.setattr(probe, "cache_bytes", lambda device: 2**25)
    record = sizes.with_work(live(gqa, "scenario.new_tokens=2"))
    assert record["work"]["phases"] and not probes and "efficiency.flops" not in record["unavailable"]
    assert all("fits in the processor's 32 MiB" in record["unavailable"][f"efficiency.{n}"] for n in ("mfu", "mbu"))


def test_the_probe_divides_the_work_of_its_kernels_by_their_fastest_time(monkeypatch):
    class Clock:
        """A product runs at 1 GFLOP/s, and a read takes 1 ms, but every other sample takes twice as long."""

        samples = 0

        def time(self, call):
            self.samples += 1
            is_product = getattr(call, "func", None) is torch.mm
            return (2 * len(call.args[0]) * call.args[1].numel() / 1e9 if is_product else 1e-3) * (
                1 + self.samples % 2
            ), call()

    monkeypatch.setattr(probe, "clock_for", lambda devices: Clock())
    monkeypatch.setattr(probe, "buffer_bytes", lambda device: 2**20)
    monkeypatch.setattr(probe, "SECONDS", 0)
    session = Session(None)
    with session.cleanup:
        found = probe.measure(session, "cpu", "float32", 1, False)
    assert (found["flops"], found["bandwidth"]) == pytest.approx((1e9, 2**20 / 1e-3))


@pytest.mark.slow
def test_a_real_model_gets_shares_from_a_real_probe_unless_it_is_turned_off(bench):
    words = ("backend.model=distilbert/distilgpt2", "scenario.new_tokens=4", "scenario.duration=0")
    run = bench(*words)
    assert run.ok["metrics"]["efficiency.mfu"]["value"] > 0 and "MBU" in run.out and "Bound by" in run.out
    assert "efficiency." not in json.dumps(bench(*words, "scenario.efficiency=false").ok["metrics"])

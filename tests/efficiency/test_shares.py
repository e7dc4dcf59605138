"""The probe of the machine's limits, and the shares of them."""

import json
import time

import bitsandbytes
import pytest
import torch
import transformers
from support import models, records, sizes

from steadybench.analysis.metrics import bounds
from steadybench.config.experiment import Experiment
from steadybench.core.errors import PointFailure
from steadybench.engines.pytorch import probe
from steadybench.engines.pytorch.precision import Tf32
from steadybench.engines.pytorch.work import WorkCounter
from steadybench.measure.session import Session
from steadybench.views import document, point

FAST, FLOAT32 = 1e15, {"float32": 1.0}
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
    assert bounds(result) == {"prefill": "compute", "decode": "memory"}
    text = document.plain(point.describe(result))
    assert "50% MFU" in text and "25% MBU" in text and "In decode neither limit is near" in text
    assert not result.warnings


@pytest.fixture
def probes(monkeypatch, tmp_path):
    """The calls of a stand-in probe, on a machine with no cache. It answers with `answer`, and `rates` by dtype."""

    class Calls(list):
        answer, rates = {"flops": FAST, "bandwidth": FAST, "busy": False}, {}

    def measure(session, **arguments):
        calls.append(arguments)
        return calls.answer | {"flops": calls.rates.get(arguments["dtype"], calls.answer["flops"])}

    calls = Calls()
    monkeypatch.setenv("STEADYBENCH_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(probe, "measure", measure)
    monkeypatch.setattr(probe, "cache_bytes", lambda device: 0)
    return calls


@pytest.fixture
def bfloat16_units(monkeypatch):
    """bitsandbytes as on a processor with AVX-512 BF16: it repacks its weights, and calls a kernel of its own."""

    def kernel(rows, weight, shape, *state):
        return rows.new_zeros(*rows.shape[:-1], shape[0])

    monkeypatch.setattr(bitsandbytes.nn.modules, "has_avx512bf16", lambda: True)
    with torch.library._scoped_library("bitsandbytes", "IMPL") as library:
        if not bitsandbytes.functional.has_avx512bf16():
            library.impl("gemv_4bit", kernel, "CPU")
        yield


def worked(live, model, *overrides):
    return sizes.with_work(live(model, "scenario.new_tokens=2", *overrides))


def test_limits_are_probed_once_for_each_dtype_and_thread_count(live, gqa, probes):
    chosen = [("float32", 1), ("float32", 1), ("bfloat16", 1), ("float32", 2), ("bfloat16", 1)]
    probes.rates = {"bfloat16": 2 * FAST}
    for dtype, threads in chosen:
        record = worked(live, gqa, f"backend.torch_dtype={dtype}", f"backend.intra_op_num_threads={threads}")
    assert [(call["dtype"], call["threads"]) for call in probes] == list(dict.fromkeys(chosen))
    assert record["work"]["limits"]["flops"] == pytest.approx(2 * FAST)


def test_each_product_is_held_against_the_dtype_of_its_kernel(live, gqa, probes, bfloat16_units, tmp_path):
    probes.rates = {"bfloat16": 10 * FAST, "float16": FAST}
    scenario = live(gqa, "scenario.new_tokens=2", "quantization=bnb_nf4", "backend.torch_dtype=float16")
    record = sizes.with_work(scenario)
    work, tokens = record["work"], record["effective"]["input_shapes"]["sequence_length"]
    packed = 2 * tokens * 2 * (3 * 64 * 64 + 3 * 64 * 128)  # the head and attention stay in float16
    rest = work["phases"]["prefill"]["flops"] - packed
    assert work["dtype"] == record["effective"]["compute_dtype"] == "bfloat16"
    assert work["limits"]["flops"] == pytest.approx((packed + rest) / (packed / 10 + rest) * FAST, rel=0.01)
    result = records.save(tmp_path, [records.trial(record)], scenario={"new_tokens": 2})
    assert "in bfloat16 and float16" in document.plain(point.describe(result))


@pytest.mark.parametrize(("instructions", "dtype"), [("AVX512", "int8"), ("AVX2", "float32")])
def test_int8_layers_multiply_in_floats_without_avx512(live, gqa, probes, monkeypatch, instructions, dtype):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: instructions)
    assert worked(live, gqa, "quantization=bnb_8bit")["work"]["dtype"] == probes[0]["dtype"] == dtype


def test_a_packed_kernel_of_torch_widens_its_operands_on_a_cpu():
    rows, scales = torch.ones(2, 32, dtype=torch.bfloat16), torch.ones(16, dtype=torch.bfloat16)
    with WorkCounter([]) as counting:
        torch._weight_int8pack_mm(rows, torch.ones(16, 32, dtype=torch.int8), scales)
    assert counting.tally.flops == {"float32": 2 * 2 * 32 * 16}


def test_tf32_has_a_limit_of_its_own(live, gqa, probes, monkeypatch):
    monkeypatch.setattr(Tf32, "effective", lambda self, model: {"tf32": True})
    assert worked(live, gqa)["work"]["dtype"] == probes[0]["dtype"] == "tf32"


@pytest.mark.parametrize(("kind", "share", "other"), [("flops", "mfu", "mbu"), ("bandwidth", "mbu", "mfu")])
def test_a_beaten_limit_is_probed_again_and_then_replaced_or_unknown(live, gqa, probes, tmp_path, kind, share, other):
    fast = probes.answer
    probes.answer = fast | {kind: 1.0}
    record = worked(live, gqa)
    assert len(probes) == 2 and "limit is unknown" in record["unavailable"][f"efficiency.{share}"]
    result = records.save(tmp_path, [records.trial(record)], scenario={"new_tokens": 2})
    assert result.value(f"efficiency.{share}") is None and 0 < result.value(f"efficiency.{other}") < 1
    assert result.value(f"efficiency.{kind}") > 0
    probes.answer = fast
    for _ in range(2):
        record = worked(live, gqa)
        assert len(probes) == 3 and record["work"]["limits"][kind] == pytest.approx(FAST)
        assert f"efficiency.{share}" not in record["unavailable"]


@pytest.mark.parametrize("source", ["checkpoint", "call"])
def test_decoding_without_a_cache_has_no_bandwidth(live, probes, tmp_path, source):
    folder = models.save_llama(tmp_path / "model")
    if source == "checkpoint":
        transformers.GenerationConfig(use_cache=False).save_pretrained(folder)
    record = worked(live, f"backend.model={folder}", *["scenario.generate_kwargs.use_cache=false"] * (source == "call"))
    assert list(record["work"]["phases"]) == ["prefill"]
    assert all("without a cache" in record["unavailable"][f"efficiency.{name}"] for name in ("bandwidth", "mbu"))


def machine(device="cpu", **session):
    experiment = Experiment.from_dict({"model": {"name_or_path": "any"}})
    return probe.Machine(Session(experiment, **session), torch.device(device), 1, records.ENVIRONMENT)


def test_a_probe_of_a_busy_machine_is_repeated_later_and_the_best_counts(probes, monkeypatch):
    now, probes.answer = time.time(), {"flops": 1.0, "bandwidth": 4.0, "busy": True}
    assert machine().limits(FLOAT32) == machine().limits(FLOAT32) == probes.answer and len(probes) == 1
    probes.answer = {"flops": 2.0, "bandwidth": 3.0, "busy": False}
    for hours in (1, 2):
        monkeypatch.setattr(time, "time", lambda hours=hours: now + 3600 * hours)
        assert machine().limits(FLOAT32) == {"flops": 2.0, "bandwidth": 4.0, "busy": False} and len(probes) == 2


@pytest.mark.parametrize("damage", [b"", b'{"flops": 1', b'{"flops": "many"}'])
def test_damaged_limits_are_probed_again(probes, tmp_path, damage):
    expected = machine().limits(FLOAT32)
    next(tmp_path.rglob("limits.json")).write_bytes(damage)
    assert machine().limits(FLOAT32) == expected and len(probes) == 2


def test_a_gpu_is_probed_with_no_second_process(probes, monkeypatch):
    def exclusive(job, arguments):
        raise PointFailure("CUDA-capable device(s) is/are busy or unavailable")

    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "A GPU in exclusive mode")
    assert machine("cuda:0", delegate=exclusive).limits(FLOAT32)["flops"] == pytest.approx(FAST)
    with pytest.raises(PointFailure):
        machine("cpu", delegate=exclusive).limits(FLOAT32)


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
        found = probe.measure(session, "cpu", "float32", 1)
    assert (found["flops"], found["bandwidth"]) == pytest.approx((1e9, 2**20 / 1e-3))


@pytest.mark.slow
def test_a_real_model_gets_shares_from_a_real_probe_unless_it_is_turned_off(bench):
    words = ("backend.model=distilbert/distilgpt2", "scenario.new_tokens=4", "scenario.duration=0")
    run = bench(*words)
    assert run.ok["metrics"]["efficiency.mfu"]["value"] > 0 and "MBU" in run.out and "Bound by" in run.out
    assert "efficiency." not in json.dumps(bench(*words, "scenario.efficiency=false").ok["metrics"])

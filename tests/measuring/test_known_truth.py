"""The figures, graded against a model whose times and memory the test sets.

A sleep never ends early, so lower bounds are exact. Upper bounds only tell one known time from another.
"""

import json

import pytest
from support.commands import QUICK, warning

MIB = 2**20


def test_the_real_command_reports_what_the_model_did(command, known):
    settings = "{prefill_seconds:0.2,token_seconds:0.01,cold_seconds:2.0}"
    run = command(
        *known,
        f"model.overrides={settings}",
        "scenario.new_tokens=11",
        "scenario.iterations=10",
        "scenario.duration=0",
        "scenario.warmup_runs=0",
        "scenario.input_shapes.batch_size=3",
    )
    metrics = run.ok["metrics"]
    assert metrics["generate.ttft"]["count"] == metrics["generate.latency"]["count"] == 10
    assert metrics["generate.itl"]["count"] == 100
    assert 0.2 <= metrics["generate.ttft"]["value"] < 0.3
    assert 0.01 <= metrics["generate.itl"]["value"] < 0.1
    assert metrics["generate.throughput"]["value"] == pytest.approx(33 / metrics["generate.latency"]["value"], rel=0.02)
    assert 30 < metrics["decode.throughput"]["value"] <= 300
    assert metrics["first_call.latency"]["value"] >= 2.3
    for name in ("generate.latency", "generate.ttft", "generate.itl"):
        assert metrics[name]["max"] < 2.0
    assert metrics["load.latency"]["value"] < 2.0
    assert "\x1b" not in run.out + run.err
    assert "Time to first token" in run.out and "measuring" in run.err


@pytest.mark.slow
def test_a_brief_spike_is_working_memory(command, known):
    run = command(*known, *QUICK, "backend.device=cpu", "model.overrides.spike_mib=300", "scenario.new_tokens=2")
    metrics = run.ok["metrics"]
    assert metrics["memory.working"]["value"] == pytest.approx(300 * MIB, rel=0.1)
    assert metrics["memory.peak"]["value"] > 300 * MIB
    assert metrics["memory.weights"]["value"] == 64 * 64 * 4
    assert metrics["memory.device_peak"] == {"unit": "B", "value": None, "unavailable": "the device is a CPU"}


@pytest.mark.slow
def test_memory_that_is_held_is_not_working_memory(bench, known):
    metrics = bench(*known, *QUICK, "backend.device=cpu", "model.overrides.ballast_mib=100").ok["metrics"]
    assert metrics["memory.weights"]["value"] == 100 * MIB + 64 * 64 * 4
    assert metrics["memory.working"]["value"] < 5 * MIB


def test_an_end_of_text_token_cannot_cut_a_call_short(bench, known):
    result = bench(*known, *QUICK, "model.overrides.favourite_token=2", "scenario.new_tokens=7").ok
    assert [call["new_tokens"] for call in result["trials"][0]["ranks"][0]["calls"]] == [7, 7]
    assert not warning(result, "token_count")


def test_every_call_has_the_measured_shape_and_no_special_token(bench, known, tmp_path):
    journal = tmp_path / "journal"
    shapes = "scenario.input_shapes={batch_size:4,sequence_length:100}"
    bench(
        *known, *QUICK, shapes, "scenario.warmup_runs=3", "scenario.memory=false", f"model.overrides.journal={journal}"
    )
    prompts = [json.loads(line)["input_ids"] for line in journal.read_text().splitlines()]
    assert len(prompts) == 1 + 3 + 2 + 2  # first, warm-up, timed, and those that read the output and count the work
    assert all(prompt == prompts[0] for prompt in prompts)
    assert (len(prompts[0]), len(prompts[0][0])) == (4, 100)
    assert not {0, 2} & {token for row in prompts[0] for token in row}


def test_forward_counts_samples(bench, known):
    arguments = ("scenario.method=forward", "scenario.input_shapes.batch_size=5", "scenario.iterations=3")
    result = bench(*known, *QUICK, *arguments, "model.overrides.prefill_seconds=0.05", "scenario.new_tokens=4").ok
    metrics = result["metrics"]
    assert metrics["forward.latency"]["value"] >= 0.05
    assert metrics["forward.throughput"]["value"] == pytest.approx(5 / metrics["forward.latency"]["value"])
    assert not any(name.startswith("generate") for name in metrics)
    assert "scenario.new_tokens" in warning(result, "not_applicable")


def test_one_token_has_no_gap_and_says_so(bench, known):
    run = bench(*known, *QUICK, "scenario.new_tokens=1")
    assert run.ok["metrics"]["generate.itl"]["value"] is None
    assert "Time between tokens is unavailable, because one new token" in run.out

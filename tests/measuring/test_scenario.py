"""The keys of the scenario and of every backend, each by its effect."""

import json

import pytest
import torch
from support.commands import QUICK, warning


def test_a_result_has_every_promised_field(bench, llama):
    result = bench(f"backend.model={llama}", *QUICK, "backend.device=cpu", "scenario.new_tokens=3").ok
    assert (result["schema_version"], result["error"]) == (1, None)
    names = [result["config"][group]["name"] for group in ("backend", "model", "quantization", "scenario", "launcher")]
    assert names == ["pytorch", "pretrained", "none", "inference", "process"]
    inferred = {"task": "text-generation", "library": "transformers", "model_type": "llama"}
    assert result["config"]["backend"].items() >= {**inferred, "version": torch.__version__}.items()
    expected = {"device": "cpu", "dtype": "float32", "output_dtype": "float32", "attention": "sdpa", "world_size": 1}
    expected |= {"parameters": 115008, "quantized_modules": 0, "adapter_modules": 0, "compiled_graphs": 0}
    assert result["effective"].items() >= {**expected, "bettertransformer": False, "tf32": False}.items()
    assert result["environment"].keys() >= {"cpu", "memory", "gpus", "libraries", "git", "load_average"}
    assert result["metrics"]["memory.weights"]["value"] == pytest.approx(4 * 115008, abs=128)


@pytest.mark.slow
def test_latency_and_memory_can_each_be_left_out(bench, llama):
    common = (f"backend.model={llama}", "scenario.new_tokens=2")
    timed = bench(*common, *QUICK, "scenario.memory=false").ok["metrics"]
    assert "generate.latency" in timed and not any(name.startswith("memory") for name in timed)
    weighed = bench(*common, "scenario.latency=false").ok
    assert "memory.working" in weighed["metrics"] and "generate.latency" not in weighed["metrics"]
    assert weighed["trials"][0]["ranks"][0]["calls"] == []


@pytest.mark.slow
def test_trials_are_fresh_processes_and_give_an_interval(bench, known, tmp_path):
    run = bench(*known, *QUICK, "scenario.trials=3", f"model.overrides.journal={tmp_path / 'journal'}")
    assert len({json.loads(line)["pid"] for line in (tmp_path / "journal").read_text().splitlines()}) == 3
    latency = run.ok["metrics"]["generate.latency"]
    assert latency["count"] == 6 and latency["interval"][0] <= latency["value"] <= latency["interval"][1]
    assert "95% interval, 3 trials" in run.out


@pytest.mark.slow
def test_working_memory_does_not_depend_on_what_earlier_calls_left_in_the_heap(bench, llama):
    shapes = "scenario.input_shapes={batch_size:32,sequence_length:96}"
    common = (f"backend.model={llama}", *QUICK, shapes, "scenario.new_tokens=4", "backend.device=cpu")
    run = bench("-m", *common, "scenario.iterations=1,2,4,8")
    working = [result["metrics"]["memory.working"]["value"] for result in run.results]
    assert max(working) < 1.1 * min(working)


def test_automatic_warm_up_runs_and_reaches_a_verdict(bench, known):
    result = bench(*known, *QUICK, "scenario.warmup_runs=auto", "model.overrides.token_seconds=0.002").ok
    rank = result["trials"][0]["ranks"][0]
    assert len(rank["warmup"]) >= 5
    assert bool(warning(result, "unsteady")) is not rank["steady"]


def test_the_seed_decides_the_inputs(live, llama):
    def prompt(seed):
        return live(f"backend.model={llama}", "scenario.method=forward", f"backend.seed={seed}").call().logits

    assert torch.equal(prompt(1), prompt(1))
    assert not torch.equal(prompt(1), prompt(2))


def test_thread_counts_take_effect(bench, llama):
    threads = ("backend.intra_op_num_threads=300", "backend.inter_op_num_threads=3")
    arguments = (f"backend.model={llama}", "scenario.method=forward", "scenario.input_shapes.sequence_length=1")
    result = bench(*arguments, *QUICK, *threads, "scenario.memory=false").ok
    assert (result["effective"]["threads"], result["effective"]["inter_op_threads"]) == (300, 3)
    assert "available cores" in warning(result, "oversubscribed")


def test_call_arguments_reach_the_call(live, llama):
    model = f"backend.model={llama}"
    forward = live(model, "scenario.method=forward", "scenario.forward_kwargs.output_hidden_states=true")
    assert len(forward.call().hidden_states) == 3
    beams = live(model, "scenario.generate_kwargs={num_beams:3,num_return_sequences:2,max_new_tokens:4}")
    call = beams.loop.call()
    assert (call["sequences"], call["new_tokens"], len(call["token_times"])) == (2, 4, 4)


@pytest.mark.parametrize("method", ["forward", "generate"])
def test_a_mistyped_call_argument_is_refused(bench, llama, method):
    run = bench(
        f"backend.model={llama}", *QUICK, f"scenario.method={method}", f"scenario.{method}_kwargs.use_cahce=false"
    )
    assert run.code == 2 and f"scenario.{method}_kwargs.use_cahce" in run.err


def test_keys_that_do_not_apply_are_noted(bench, bert):
    unused = ("scenario.new_tokens=5", "scenario.generate_kwargs.num_beams=2", "backend.device_ids=0")
    run = bench(f"backend.model={bert}", *QUICK, *unused, "backend.device=cpu", "launcher=inline")
    for key in ("scenario.new_tokens", "scenario.generate_kwargs", "backend.device_ids"):
        assert key in warning(run.ok, "not_applicable") and key in run.out
    assert run.ok["effective"]["start_method"] == "inline"
    assert "Loading weights" not in run.err + run.out


@pytest.mark.parametrize(("printed", "logged"), [(True, False), (False, True)])
def test_the_table_goes_where_it_is_asked_to(bench, bert, printed, logged):
    run = bench(f"backend.model={bert}", *QUICK, f"print_report={printed}", f"log_report={logged}")
    log = run.folder / "bench.log"
    assert ("Forward call" in run.out) is printed
    assert (log.exists() and "Forward call" in log.read_text()) is logged


def main_job(bench, *words):
    short = (*QUICK, "scenario.warmup_runs=0", "scenario.new_tokens=2", "scenario.input_shapes.sequence_length=4")
    return bench(
        "--config-name=llama_bnb", "backend.torch_dtype=float16", "scenario.efficiency=false", *short, *words
    ).ok


def test_the_main_job_on_the_real_model(bench):
    result = main_job(bench)
    assert [result["effective"][key] for key in ("quantized_modules", "dtype")] == [210, "float16"]
    assert result["metrics"]["memory.weights"]["value"] < 134_515_008


@pytest.mark.slow
def test_the_real_models_quantizations_differ_as_they_should(bench):
    results = {choice: main_job(bench, f"quantization={choice}") for choice in ("bnb_nf4", "bnb_8bit", "none")}
    weights = {choice: result["metrics"]["memory.weights"]["value"] for choice, result in results.items()}
    assert [result["effective"]["quantized_modules"] for result in results.values()] == [210, 210, 0]
    assert {result["effective"]["parameters"] for result in results.values()} == {134_515_008}
    assert {result["effective"]["dtype"] for result in results.values()} == {"float16"}
    assert weights["bnb_nf4"] < weights["none"] / 2 < weights["bnb_8bit"] < weights["none"] * 0.65

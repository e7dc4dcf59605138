"""Training through the commands: optimum-benchmark's files, a sweep and its report, the plan and a gate."""

import json
from pathlib import Path

import pytest
from support import trainees, trials
from support.commands import QUICK, warning

from steadybench.compose.composer import Composer
from steadybench.compose.grid import Grid
from steadybench.core.errors import ConfigError

PEER = Path(__file__).parents[1] / "configs" / "peer"
EXAMPLES = sorted((Path(__file__).parents[2] / "examples" / "training").glob("*.yaml"))
TIMED = ("scenario=training", "backend.device=cpu", "model=custom", f"model.factory={trainees.__file__}:timed")


@pytest.fixture(scope="module")
def peer():
    return Composer("fine_tune", [str(PEER)])


def test_a_training_file_of_optimum_benchmark_runs_unchanged(bench, llama):
    run = bench(f"--config-dir={PEER}", "--config-name=fine_tune", f"backend.model={llama}", "launcher=inline")
    result = run.ok
    assert (result["metrics"]["train.latency"]["count"], len(result["trials"][0]["ranks"][0]["warmup"])) == (3, 1)
    for words in (
        "batch 3 × 2 accumulated = 6 · 12 tokens",
        "fused AdamW · checkpointing in 2 blocks · clipped at 0.5",
    ):
        assert words in run.out
    assert result["effective"]["autocast"] == "bfloat16" and "energy.total" in result["metrics"]
    assert all(key in warning(result, "not_applicable") for key in ("dataset_size", "logging_steps"))
    assert "relies on defaults" not in run.err


def test_the_config_that_it_saves_is_read(tmp_path):
    arguments = {
        "per_device_train_batch_size": 2,
        "max_steps": 30,
        "output_dir": "x",
        "ddp_find_unused_parameters": False,
    }
    scenario = {"name": "training", "_target_": "optimum_benchmark.scenarios.training.scenario.TrainingScenario"}
    scenario |= {"max_steps": 140, "warmup_steps": 10, "training_arguments": arguments, "memory": False}
    (tmp_path / "saved.json").write_text(json.dumps({"backend": {"model": "a/b"}, "scenario": scenario}))
    found = Composer(str(tmp_path / "saved.json")).experiment([])
    scenario = found.scenario
    assert (found.refusal, scenario.iterations, scenario.warmup_runs, scenario.duration) == (None, 20, 9, 0)


@pytest.mark.parametrize(
    ("arguments", "strategy", "options"),
    [
        ("{fsdp:full_shard}", "fsdp", {}),
        ("{ddp_find_unused_parameters:true}", None, {"find_unused_parameters": True}),
        (
            "{deepspeed:{zero_optimization:{stage:2,overlap_comm:true,reduce_bucket_size:auto}}}",
            "zero2",
            {"overlap_comm": True},
        ),
    ],
)
def test_the_trainers_strategies_become_ours(peer, arguments, strategy, options):
    found = peer.experiment(["launcher=torchrun", f"scenario.training_arguments={arguments}"])
    assert (found.refusal, found.scenario.strategy, found.scenario.strategy_kwargs) == (None, strategy, options)


def test_our_own_keys_win_over_its_file_and_its_other_defaults_are_noted(peer):
    assert peer.experiment(["scenario.iterations=7"]).scenario.iterations == 7
    mine = peer.experiment(["scenario.gradient_checkpointing=false", "backend.autocast_enabled=false"])
    assert not (mine.scenario.gradient_checkpointing or mine.backend.autocast_enabled)
    assert not peer.experiment(["scenario.training_arguments.ddp_find_unused_parameters=true"]).refusal
    with pytest.raises(ConfigError, match="leaves no step"):
        peer.experiment(["scenario.max_steps=2"])
    notes = Grid(Composer("_base_", [str(PEER)]), ["scenario=training", "backend.model=a/b"]).notes
    assert any("not 16" in note and "no clipping" in note for note in notes)


def test_several_gpus_in_one_process_are_a_warning():
    found = trials.composer().experiment(["scenario=training", "backend.model=a/b", "backend.device_ids=[0,1]"])
    assert "launcher=torchrun launcher.nproc_per_node=2" in found.notices[0]["message"]


def test_keys_that_inference_shares_with_training_keep_their_place_in_a_points_name():
    keys = "scenario={iterations:5,new_tokens:2,method:generate,energy:true}"
    point = trials.composer().experiment(["backend.model=a/b", keys]).point()
    assert point.startswith("b_method-generate_new_tokens-2_iterations-5_energy-True-")


@pytest.mark.slow
def test_ways_to_take_one_step_are_rivals_in_the_table_and_the_report(bench, llama, tmp_path):
    words = (
        "-m",
        "scenario=training",
        "launcher=inline",
        f"backend.model={llama}",
        *QUICK,
        "scenario.efficiency=false",
    )
    for batch, batches in ((4, 1), (2, 2)):
        step = f"scenario={{input_shapes:{{batch_size:{batch}}},gradient_accumulation_steps:{batches}}}"
        run = bench(*words, step, "scenario.optimizer=adamw,sgd")
    assert run.ok and all(header in run.out for header in ("samples/s", "gradients", "optimizer", "activations"))
    shown = bench("show", run.folder, "--where", "latency<1min", "--where", "memory.optimizer=0").out
    assert "2 points" in shown and "different work" not in shown
    assert bench("report", run.folder, "-o", tmp_path / "report.html").code == 0
    page = (tmp_path / "report.html").read_text()
    assert "Fastest" in page and "Only points that did the same work" not in page


@pytest.mark.parametrize(
    ("words", "needs"),
    [
        (("backend.model=a/b", "scenario=inference", "--metric", "train.latency"), "needs scenario=training"),
        (("backend.model=a/b", "scenario.method=forward", "--metric", "memory.gradients"), "needs scenario=training"),
        ((*TIMED, "--metric", "forward.latency"), "needs scenario=inference"),
        (("backend.model=a/b", "--baseline", "scenario=training"), "on both"),
    ],
)
def test_a_gate_says_which_scenario_a_metric_needs(bench, words, needs):
    run = bench("gate", *words, "--candidate", "backend.seed=1")
    assert run.code == 2 and needs in run.err


@pytest.mark.slow
def test_failed_steps_cannot_make_a_slower_candidate_pass(bench):
    slower = f"model.kwargs.backward_ms=30 model.kwargs.failing={list(range(1, 200, 2))!s}".replace(", ", ",")
    run = bench("gate", *TIMED, "model.kwargs.backward_ms=10", "--candidate", slower)
    assert run.code == 1 and "train.latency" in run.out and "NaN" in run.out, run.out + run.err


@pytest.mark.slow
def test_the_plan_says_what_will_not_fit(bench, llama):
    words = ("plan", "-m", "scenario=training", f"backend.model={llama}", "launcher.memory_limit=1GiB")
    run = bench(*words, "scenario.input_shapes.batch_size=1,4000", "backend.device=cpu")
    assert "gradients  optimizer  activations" in run.out and "KV cache" not in run.out
    assert "will not fit (#2)" in run.out and "try adapters" in run.out


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
def test_an_example_is_accepted(path):
    assert Composer(str(path)).experiment([]).refusal is None


@pytest.mark.slow
@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
def test_an_example_runs(bench, path):
    brief = "scenario={warmup_runs:0,iterations:1,duration:0,memory:false,efficiency:false}"
    metrics = bench(f"--config-name={path}", brief).ok["metrics"]
    assert metrics["train.last_loss"]["value"] < metrics["train.first_loss"]["value"]

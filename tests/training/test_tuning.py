"""A tune of training."""

import json

import pytest
from support import trainees

TIMED = ("scenario=training", "backend.device=cpu", "model=custom", f"model.factory={trainees.__file__}:timed")


@pytest.mark.slow
def test_the_fastest_setting_within_a_bound_on_memory(bench, tmp_path):
    """A step takes as long whatever its batch, so the larger batch has four times the throughput."""
    space = ("model.kwargs.forward_ms=10", "model.kwargs.batch=2,8", "scenario.optimizer=adamw,sgd")
    goal = ("--minimize", "latency", "--where", "memory.optimizer<1", "--threshold", "50%")
    run = bench("tune", *TIMED, *space, *goal, "--json", tmp_path / "t.json")
    answer = json.loads((tmp_path / "t.json").read_text())
    assert (run.code, answer["objective"]) == (0, "train.throughput"), run.out + run.err
    assert answer["best"]["overrides"] == ["model.kwargs.batch=8", "scenario.optimizer=sgd"]
    assert (
        bench(f"--config-name={run.folder / 'best.yaml'}", "scenario.duration=0").ok["effective"]["optimizer"] == "SGD"
    )


@pytest.mark.parametrize(
    ("words", "needs"),
    [
        (("backend.model=a/b", "--minimize", "train.latency"), "scenario=training"),
        ((*TIMED, "--minimize", "forward.latency"), "scenario=inference"),
        ((*TIMED, "--minimize", "latency", "--where", "quality.kl<1"), "scenario=inference"),
    ],
)
def test_a_metric_of_the_other_scenario_is_refused(bench, words, needs):
    run = bench("tune", "backend.seed=1,2", *words)
    assert run.code == 2 and f"needs {needs}" in run.err

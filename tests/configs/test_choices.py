"""Switching a group's choice, and choices from other packages."""

import os
from pathlib import Path

import pytest
import yaml
from support.commands import QUICK

from steadybench.compose.composer import Composer
from steadybench.compose.grid import Grid

TARGET = "support.plugin_backend.NapConfig"
WITH_PLUGIN = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[1])}


def test_a_target_in_a_file_brings_its_own_keys_and_defaults(command, tmp_path):
    (tmp_path / "mine.yaml").write_text(f"backend:\n  _target_: {TARGET}\n  model: a/b\n  seconds: '0.5'\n")
    run = command("--config-name=mine.yaml", "--cfg", "job", "backend.device=cpu", env=WITH_PLUGIN)
    backend = yaml.safe_load(run.out)["backend"]
    assert (backend["name"], backend["seconds"], backend["seed"], backend["device"]) == ("nap", 0.5, 1, "cpu")
    assert not run.err and "torch_dtype" not in backend


def test_a_target_that_cannot_be_imported_is_placed(bench, tmp_path):
    (tmp_path / "mine.yaml").write_text("backend:\n  _target_: nowhere.Config\n")
    assert "line 2: backend._target_=nowhere.Config cannot be imported" in bench(f"-cn={tmp_path}/mine.yaml").err


@pytest.mark.slow
def test_a_backend_from_another_package_runs_as_a_choice(command, tmp_path, bert):
    (tmp_path / "configs/backend").mkdir(parents=True)
    (tmp_path / "configs/backend/nap.yaml").write_text(f"_target_: {TARGET}\nseconds: 0.01\n")
    run = command("-m", "backend=nap,pytorch", f"backend.model={bert}", *QUICK, env=WITH_PLUGIN)
    assert run.ok
    (result,) = (result for result in run.results if result["config"]["backend"]["name"] == "nap")
    assert result["effective"]["seconds"] == 0.01 <= result["metrics"]["forward.latency"]["value"]


def test_the_printed_config_is_the_same_point_again(bench, tmp_path):
    lines = ["backend=onnxruntime", "backend.model=a/b", "quantization=onnx_dynamic", "launcher=torchrun"]
    (tmp_path / "printed.yaml").write_text(bench(*lines, "--cfg", "job").out)
    assert Composer(str(tmp_path / "printed.yaml")).experiment([]).point() == Composer().experiment(lines).point()


def test_choices_are_swept_over_a_named_config():
    grid = Grid(Composer("llama_bnb"), ["backend=pytorch,onnxruntime", "quantization=bnb_nf4,onnx_dynamic"], True)
    runs = [(p.experiment.backend.name, p.experiment.quantization.name) for p in grid if not p.experiment.refusal]
    assert runs == [("pytorch", "bnb_nf4"), ("onnxruntime", "onnx_dynamic")]


def test_hydras_search_path_finds_more_configs(tmp_path):
    (tmp_path / "elsewhere/backend").mkdir(parents=True)
    (tmp_path / "elsewhere/backend/half.yml").write_text("defaults: [pytorch, _self_]\ntorch_dtype: fp16\n")
    (tmp_path / "mine.yaml").write_text(f"hydra:\n  searchpath:\n    - file://{tmp_path}/elsewhere\n")
    assert Composer(str(tmp_path / "mine.yaml")).experiment(["backend=half"]).backend.torch_dtype == "float16"


def test_a_factorys_arguments_need_no_plus_and_can_be_swept():
    lines = ["model=custom", "backend=python", "model.factory=json:loads", "model.kwargs.size=1,2"]
    grid = Grid(Composer(), [*lines, "model.kwargs.name=a", "model.kwargs.rate=0.5"], multirun=True)
    assert [point.experiment.model.kwargs for point in grid] == [{"size": n, "name": "a", "rate": 0.5} for n in (1, 2)]
    assert len({point.experiment.point() for point in grid}) == 2

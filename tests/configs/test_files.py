"""Users' own YAML, and the ways to write an override."""

import os
import subprocess
from pathlib import Path

import pytest
import torch
import yaml
from hypothesis import given
from hypothesis import strategies as st
from support.commands import BENCH

from steadybench.compose.composer import Composer
from steadybench.compose.grid import Grid
from steadybench.compose.overrides import written
from steadybench.core.errors import ConfigError

BODY = "backend:\n  model: some/model\n  torch_dtype: float16\nscenario:\n  iterations: 5\n"


def compose(folder, text, *overrides, name="mine.yaml"):
    (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return Composer(Path(name).stem, [str(folder)]).experiment(overrides)


def test_a_file_extends_a_packaged_config(tmp_path):
    text = "defaults:\n  - llama_bnb\n  - _self_\n  - override quantization: bnb_8bit\nscenario:\n  new_tokens: 7\n"
    experiment = compose(tmp_path, text)
    assert experiment.model.name_or_path == "HuggingFaceTB/SmolLM2-135M-Instruct"
    assert (experiment.quantization.target_dtype, experiment.scenario.new_tokens) == ("int8", 7)
    assert experiment.folder == Path("runs/mine")


@pytest.mark.parametrize(
    "defaults",
    [
        "",
        "defaults: [steadybench, _self_]\n",
        "defaults: [steadybench]\n",
        "defaults: [benchmark, {backend: pytorch}, {scenario: inference}, {launcher: process}, _self_]\n",
        "defaults: [benchmark, {backend: pytorch}, _self_]\n",
        "defaults: [{quantization: none}, _self_]\n",
        "defaults: [benchmark, {quantization: none}, _self_]\n",
        "defaults: [{backend: pytorch}, _self_, {override quantization: none}]\n",
        "defaults: [_self_, {override quantization: none}]\n",
    ],
)
def test_a_file_gets_the_groups_that_it_leaves_out(tmp_path, defaults):
    experiment = compose(tmp_path, defaults + BODY, "quantization=bnb_nf4", "launcher=inline")
    assert experiment.refusal is None
    assert (experiment.scenario.iterations, experiment.quantization.torch_dtype) == (5, "float16")
    assert experiment.launcher.name == "inline"


def test_the_users_file_wins_over_a_packaged_one(tmp_path, monkeypatch):
    (tmp_path / "configs").mkdir()
    assert compose(tmp_path / "configs", BODY, name="llama_bnb.yaml").model.name_or_path == "some/model"
    monkeypatch.chdir(tmp_path)
    assert Composer("llama_bnb").experiment([]).model.name_or_path == "some/model"


def test_a_user_can_add_a_choice(tmp_path):
    (tmp_path / "quantization").mkdir()
    (tmp_path / "quantization/double.yaml").write_text("defaults: [bnb_nf4, _self_]\nbnb_4bit_use_double_quant: true\n")
    spec = compose(tmp_path, BODY, "quantization=double").quantization
    assert (spec.bnb_4bit_quant_type, spec.bnb_4bit_use_double_quant) == ("nf4", True)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (BODY + "  iteration: 5\n", "mine.yaml, line 6: Unknown key scenario.iteration. Did you mean iterations?"),
        (BODY.replace("5", "five"), "line 5: scenario.iterations=five"),
        (BODY + "  iterations: 6\n", "mine.yaml, line 6"),
        (BODY.replace("  iter", "\titer"), "line 5.*spaces"),
        (BODY + "quantization: bnb_nf4\n", "override quantization: bnb_nf4"),
        ("defaults: [steadybench, {quantization: bnb_nf4}]\n", "override quantization"),
        ("defaults: [mine]\n", "lists itself"),
        ("- a\n- b\n", "must hold a map"),
        ("defaults:\n  - benchmark\n  - _bsae_\n", "line 3: The config _bsae_ was not found"),
        ("defaults:\n  backend: pytorch\n", "line 1: 'defaults' must be a list"),
        (BODY + "hydra:\n  runn: {}\n", "line 7: hydra.runn"),
        (
            BODY + "hydra:\n  mode: multirun\n  sweeper:\n    params:\n      backend.seed: 1,x\n",
            "line 10: backend.seed=x",
        ),
        (BODY + "name: ${nowhere}\n", "line 6: name: .*nowhere"),
        (BODY + "name: ${open\n", "line 6"),
        (BODY + "---\n" + BODY, "line 7: a second YAML document"),
        (BODY.replace("some/model", "“some/model”"), "line 2: .*straight"),
        (BODY.replace("some/model", '"C:\\Users"'), "line 2: .*single quotes"),
        ("backend:\n  - model: a/b\n", "line 1: .*no dash"),
        ("backend:\n  model:a/b\n", "line 1: .*space after"),
        ("backend.model: a/b\n", "line 1: .*a line of its own"),
        (b"name: caf\xe9\n", "line 1.*UTF-8"),
    ],
)
def test_a_faulty_file_is_explained(tmp_path, text, words):
    (tmp_path / "mine.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
    with pytest.raises(ConfigError, match=words):
        list(Grid(Composer("mine", [str(tmp_path)]), []))


def test_the_mode_is_read_in_any_case_and_run_wins_over_it(bench, tmp_path):
    (tmp_path / "mine.yaml").write_text(
        BODY + "hydra:\n  mode: multirun\n  sweeper: {params: {backend: {seed: '1,2'}}}\n"
    )
    assert len(Grid(Composer(str(tmp_path / "mine.yaml")), [])) == 2
    assert Grid(COMPOSER, ["hydra.mode=multirun"]).sweeping
    assert bench(f"-cn={tmp_path}/mine.yaml", "--run", "--cfg", "job", "-p", "backend.seed").out == "42\n"


def test_an_empty_heading_keeps_the_groups_choice(tmp_path):
    assert compose(tmp_path, "defaults: [llama_bnb, _self_]\nquantization:\n").quantization.name == "bnb_nf4"


def test_interpolations_see_overrides_and_one_time(tmp_path):
    text = BODY + "  new_tokens: ${scenario.iterations}\noutput_dir: out/${hydra:job.config_name}/${now:%f}\n"
    (tmp_path / "mine.yaml").write_text(text)
    first, second = Grid(Composer(str(tmp_path / "mine.yaml")), ["scenario.iterations=3,4"], multirun=True)
    assert (first.experiment.scenario.new_tokens, second.experiment.scenario.new_tokens) == (3, 4)
    assert first.experiment.folder == second.experiment.folder
    assert first.experiment.folder.parent == Path("out/mine")


def test_hydras_keys_for_folder_and_variables_take_effect(tmp_path):
    experiment = compose(tmp_path, BODY + "hydra:\n  run:\n    dir: there/${name}\n  job:\n    env_set:\n      A: b\n")
    assert (experiment.folder, experiment.launcher.env) == (Path("there/mine"), {"A": "b"})


def test_backend_model_wins_over_the_configs():
    experiment = Composer("llama_bnb").experiment(["backend.model=~/my café (1)", "backend.device_ids='0,1'"])
    assert experiment.model.name_or_path == os.path.expanduser("~/my café (1)")
    assert experiment.backend.device_ids == [0, 1]


def test_equal_settings_are_one_point_however_they_are_spelled():
    composer = Composer()
    short = composer.experiment(["backend.model=a/b", "backend.torch_dtype=bf16", "output_dir=x", "resume=true"])
    long = composer.experiment(["model.name_or_path=a/b", "backend.torch_dtype=bfloat16", "scenario.new_tokens=32"])
    assert short.point() == long.point() != composer.experiment(["backend.model=a/b"]).point()


COMPOSER = Composer()
LEAVES = st.none() | st.booleans() | st.integers() | st.text(st.characters(codec="utf-8", exclude_characters="$?"))


@given(
    st.recursive(LEAVES, lambda inner: st.lists(inner) | st.dictionaries(st.sampled_from("abc"), inner), max_leaves=5)
)
@pytest.mark.slow
def test_a_python_value_survives_being_an_override(value):
    experiment = COMPOSER.experiment(["backend.model=m", f"scenario.forward_kwargs.x={written(value)}"])
    assert experiment.scenario.forward_kwargs["x"] == value


def test_a_torch_dtype_is_a_dtype():
    experiment = COMPOSER.experiment(["quantization=bnb_4bit", f"quantization.torch_dtype={written(torch.bfloat16)}"])
    assert experiment.quantization.torch_dtype == "bfloat16"


def test_maps_for_one_key_merge_in_order():
    shapes = "scenario.input_shapes"
    lines = ["backend.model=m", f"{shapes}.padding=0.1", f"{shapes}={{batch_size:4}}", f"{shapes}={{padding:0.2}}"]
    (point,) = Grid(COMPOSER, [*lines, f"{shapes}.padding=0.3", f"backend.device_map={written({'': 'cpu'})}"])
    found = point.experiment.scenario.input_shapes
    assert (found.batch_size, found.padding, point.experiment.backend.device) == (4, 0.3, "cpu")


def test_hydras_flags(bench):
    job = yaml.safe_load(bench("--config-name=llama_bnb", "--cfg", "job", "backend.torch_dtype=fp16").out)
    assert (job["backend"]["torch_dtype"], job["quantization"]["bnb_4bit_quant_type"]) == ("float16", "nf4")
    assert job["backend"]["_target_"].startswith("steadybench.")
    assert bench("-cn", "llama_bnb", "--cfg", "job", "-p", "backend.seed").out == "42\n"
    assert yaml.safe_load(bench("--cfg", "hydra", "--resolve").out)["hydra"]["job"]["name"] == "bench"
    assert "bnb_nf4" in bench("--config-name=llama_bnb", "--info", "defaults").out


@pytest.mark.parametrize(
    ("line", "word"), [("quantization=bnb_n", "quantization=bnb_nf4"), ("backend.see", "backend.seed=")]
)
def test_tab_completion(tmp_path, line, word):
    env = {**os.environ, "COMP_LINE": f"bench {line}"}
    assert subprocess.check_output([BENCH, "-sc", "query=bash"], env=env, cwd=tmp_path, text=True).split() == [word]

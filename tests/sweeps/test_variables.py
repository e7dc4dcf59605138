"""The shell's variables that steer the libraries are part of a result."""

import json
import os
import shutil
from pathlib import Path

import pytest
from support.commands import QUICK

from steadybench.system import environment

SHORT = (*QUICK, "scenario.new_tokens=2")


@pytest.fixture
def shell(monkeypatch):
    """An environment in which none is set."""
    for name in environment.variables():
        monkeypatch.delenv(name)
    return monkeypatch


@pytest.mark.parametrize("name", ["ATEN_CPU_CAPABILITY", "MKL_ENABLE_INSTRUCTIONS", "MALLOC_ARENA_MAX", "KMP_AFFINITY"])
def test_setting_changing_or_removing_one_ends_a_results_validity(shell, name):
    seen = [environment.describe()]
    for value in ("1", "2"):
        shell.setenv(name, value)
        seen.append(environment.describe())
    assert [found["variables"] for found in seen] == [{}, {name: "1"}, {name: "2"}]
    for before, now in zip(seen, [*seen[1:], seen[0]], strict=True):
        assert environment.differences(before, now) == [f"the variable {name}"]


def test_a_result_of_the_first_release_holds_where_none_is_set(shell):
    stored = json.loads((Path(__file__).parents[1] / "samples" / "result.v1.json").read_text())["environment"]
    beside = {"CUDA_VISIBLE_DEVICES": "", "CUDA_DEVICE_ORDER": "PCI_BUS_ID", "CUDA_VERSION": "13", "TORCH_HOME": "/t"}
    for name, value in beside.items():
        shell.setenv(name, value)
    assert environment.differences(stored, stored | {"variables": environment.describe()["variables"]}) == []


def test_no_secret_is_recorded(shell):
    secrets = {"TORCH_HUB_TOKEN": "abc", "TRITON_PASSWORD": "abc", "TORCHINDUCTOR_REDIS_URL": "redis://abc@cache/0"}
    for name, value in secrets.items():
        shell.setenv(name, value)
    assert environment.describe()["variables"] == {}


def test_what_a_worker_sets_itself_is_not_recorded(shell):
    shell.setenv("MALLOC_ARENA_MAX", "2")
    shell.setattr(environment, "_given", os.environ)  # to have it put back
    environment.keep_variables()
    shell.setenv("TORCHINDUCTOR_FREEZING", "1")
    assert environment.describe()["variables"] == {"MALLOC_ARENA_MAX": "2"}


@pytest.mark.slow
def test_resume_measures_again_and_compare_names_the_variable(bench, known, monkeypatch, tmp_path):
    first = bench(*known, *SHORT)
    before, kept = first.ok, shutil.copytree(first.folder, tmp_path / "before")
    monkeypatch.setenv("MALLOC_ARENA_MAX", "3")
    run = bench(*known, *SHORT, "resume=true")
    assert run.ok["created_at"] > before["created_at"] and "the variable MALLOC_ARENA_MAX" in run.err
    after = run.ok
    assert bench(*known, *SHORT, "resume=true").ok == after
    assert "environment.variables.MALLOC_ARENA_MAX" in bench("compare", kept, run.folder).out

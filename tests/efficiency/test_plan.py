"""`bench plan`: its figures, and which points will not fit."""

import tempfile

import pytest

from steadybench.compose.composer import Composer
from steadybench.studies.plan import Estimate, Estimator, Machine
from steadybench.system import gpus

GIB = 2**30


@pytest.mark.slow
def test_the_plan_sizes_a_model_far_larger_than_the_memory(bench):
    run = bench(
        "plan", "-m", "model=llama,llama_3_1_405b,llama_tiny", "backend.device=cpu", "launcher.memory_limit=20GiB"
    )
    rows = [line.split() for line in run.out.splitlines()[1:] if line.split()[:1] in (["1"], ["2"], ["3"])]
    assert run.code == 0 and not run.folder.exists()
    assert [(row[2], row[-2]) for row in rows] == [
        ("6,738,415,616", "no"),
        ("405,853,388,800", "no"),
        ("106,816", "yes"),
    ]
    assert rows[0][3:7] == ["25.1", "GiB", "63.0", "MiB"] and "will not fit" in run.out


def test_a_model_that_cannot_be_read_is_unknown_and_the_others_are_sized(bench, llama, tmp_path):
    run = bench("plan", "-m", f"backend.model={tmp_path},{llama}")
    assert run.code == 0 and "size is unknown, because" in " ".join(run.out.split()) and "115,008" in run.out


def test_the_log_is_kept_only_when_a_failure_points_to_it(tmp_path, monkeypatch):
    experiment = Composer().experiment(["backend.model=a/b"])
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(type(experiment.model), "estimator", "builtins.len")
    Estimator().close()
    with Estimator() as estimator:
        reason = estimator.estimate(experiment).unknown["weights"]
    (log,) = tmp_path.glob("*.log")
    assert str(log) in reason and "TypeError" in log.read_text()


def verdict(gibs, *overrides, device="cpu", **keys):
    experiment = Composer().experiment(["backend.model=a/b", *overrides])
    return Machine().fit(experiment, Estimate(device, 1, int(gibs * GIB), 0, **keys)).verdict


@pytest.mark.parametrize(("gibs", "expected"), [(0.5, "yes"), (1.5, "tight"), (2.1, "no")])
def test_a_point_is_held_against_its_memory_limit(gibs, expected):
    assert verdict(gibs, "launcher.memory_limit=2GiB") == expected


def test_what_is_unknown_may_rule_a_point_out_but_never_in():
    unknown = {"cache": "it is quantized"}
    assert (verdict(0.1, unknown=unknown), verdict(10_000, unknown=unknown)) == ("unknown", "no")


def test_a_point_on_a_gpu_is_held_against_the_gpus_that_it_uses(monkeypatch):
    monkeypatch.setattr(gpus, "visible", lambda env: [{"name": "A", "memory": 16 * GIB}] * 2)
    spread = "backend.device_map=auto"
    assert [verdict(gibs, device="cuda") for gibs in (8, 20)] == ["yes", "no"]
    assert [verdict(gibs, spread, device="cuda") for gibs in (20, 40)] == ["yes", "offloaded"]

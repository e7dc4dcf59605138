"""What becomes of a point whose worker goes wrong, and of a worker whose parent does."""

import signal
import subprocess

import pytest
import torch
from support.commands import BENCH, QUICK, Family, wait_for

from steadybench.system import cgroup


@pytest.mark.parametrize(
    ("fault", "status", "words"),
    [
        ("segfault", "crashed", "SIGSEGV"),
        ("kill", "crashed", "SIGKILL"),
        ("exit", "crashed", "exited with code 7"),
        ("raise", "error", "RuntimeError: the model gave up"),
        ("allocate", "out_of_memory", "smaller batch"),
        ("cuda_oom", "out_of_memory", "CUDA out of memory"),
    ],
)
def test_a_fault_is_a_result(bench, known, fault, status, words):
    run = bench(*known, *QUICK, f"model.overrides.fault={fault}")
    assert (run.code, run.result["status"]) == (1, status)
    assert words in run.result["error"]["message"] and words in run.err
    assert "Traceback" not in run.err + run.out
    if fault in ("segfault", "raise"):
        assert "_misbehave" in next(run.folder.rglob("worker.log")).read_text()


def test_a_hang_ends_at_the_timeout(bench, known):
    run = bench(*known, *QUICK, "model.overrides.fault=hang", "launcher.timeout=2")
    assert (run.code, run.result["status"]) == (1, "timeout")
    assert "launcher.timeout=2" in run.result["error"]["message"]


def test_the_kernels_kill_is_told_from_anyone_elses(bench, known, monkeypatch):
    counts = iter([4])
    monkeypatch.setattr(cgroup, "oom_kills", lambda: next(counts, 5))
    result = bench(*known, *QUICK, "model.overrides.fault=kill").result
    assert result["status"] == "out_of_memory" and "kernel" in result["error"]["message"]


@pytest.mark.parametrize("start_method", ["spawn", "forkserver"])
@pytest.mark.slow
def test_nothing_outlives_a_killed_parent(known, tmp_path, start_method):
    family = Family()
    arguments = [*known, "model.overrides.fault=hang", f"launcher.start_method={start_method}"]
    parent = subprocess.Popen([BENCH, *arguments], env=family.env, cwd=tmp_path, stderr=subprocess.DEVNULL)
    try:
        wait_for(lambda: any(process.name() == "sleep" for process in family.alive()))
    finally:
        parent.send_signal(signal.SIGKILL)
        parent.wait()
    wait_for(lambda: not family.alive(), seconds=10)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["backend.device=cuda:63"], "cuda:63 is absent"),
        (["scenario.input_shapes.sequence_length=100", "scenario.new_tokens=29"], "context of 128"),
        (["backend.version=1.0"], f"torch {torch.__version__} is installed"),
    ],
)
def test_what_only_a_worker_can_refuse(bench, llama, arguments, words):
    run = bench(f"backend.model={llama}", *QUICK, *arguments, "launcher=inline")
    assert (run.code, run.result["status"]) == (2, "unsupported")
    assert words in run.err and "Traceback" not in run.err


def test_an_output_folder_that_cannot_be_written(bench, llama, tmp_path):
    (tmp_path / "file").write_text("mine")
    for folder in (tmp_path / "file", tmp_path / "file" / "below", "/proc/out"):
        run = bench(f"backend.model={llama}", f"output_dir={folder}")
        assert run.code == 2 and f"{folder} cannot be written" in run.err
    assert (tmp_path / "file").read_text() == "mine"


def test_an_interpreter_that_is_not_python(bench, llama, tmp_path):
    program = tmp_path / "program"
    program.write_text("#!/bin/sh\necho I am no interpreter\nexit 3\n")
    program.chmod(0o755)
    run = bench(f"backend.model={llama}", f"launcher.python={program}")
    assert run.code == 1 and "code 3" in run.err and "I am no interpreter" in run.err

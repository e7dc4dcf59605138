"""Jobs of the submitit launchers: against stand-ins for Slurm's commands, and on this machine."""

import json
import os

import pytest

from steadybench.launchers import slurm

SLURM = ("-m", "hydra/launcher=submitit_slurm", "backend.model=m")
ENDS = {"TIMEOUT": "timeout", "DEADLINE": "timeout", "OUT_OF_MEMORY": "out_of_memory"}
ENDS |= dict.fromkeys(("BOOT_FAIL", "CANCELLED", "COMPLETED", "FAILED", "NODE_FAIL", "PREEMPTED"), "crashed")
OTHERS = "CONFIGURING COMPLETING PENDING RUNNING RESV_DEL_HOLD REQUEUE_FED REQUEUE_HOLD REQUEUED RESIZING REVOKED"
OTHERS += " SIGNALING SPECIAL_EXIT STAGE_OUT STOPPED SUSPENDED"


@pytest.fixture
def stand_in(tmp_path, monkeypatch):
    """squeue gives each of `answers` once. Every job is 77, and the scripts that sbatch was given are returned."""

    def install(*answers, accounts=""):
        for number, answer in enumerate(answers):
            (tmp_path / f"answer{number}").write_text(answer)
        programs = {
            "sbatch": f'cat "$1" >> {tmp_path}/scripts; echo Submitted batch job 77',
            "squeue": f'set -- {tmp_path}/answer*; cat "$1"; ! grep -q down "$1"; code=$?; rm "$1"; exit $code',
            "sacct": f"printf 'JobID|State|NodeList\\n{accounts}\\n'",
            "srun": "",
            "scancel": "",
        }
        for name, body in programs.items():
            (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
            (tmp_path / name).chmod(0o755)
        return tmp_path / "scripts"

    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setattr(slurm, "_FILE_DELAY", 0)
    return install


def listing(states):
    return "".join(f"77_{number}|{state}|None\n" for number, state in enumerate(states))


def by_seed(run):
    return sorted(run.results, key=lambda result: result["config"]["backend"]["seed"])


def test_each_last_state_of_a_job_is_a_row(bench, stand_in):
    scripts = stand_in(listing(ENDS))
    keys = ("hydra.launcher.partition=night", "hydra.launcher.gpus_per_node=1")
    run = bench(*SLURM, *keys, f"backend.seed=range({len(ENDS)})")
    assert {"--partition=night", "--gpus-per-node=1", "--array=0-8%9"} <= set(scripts.read_text().split())
    assert (run.code, [result["status"] for result in by_seed(run)]) == (1, list(ENDS.values()))
    assert all(f"as {state} " in result["error"]["message"] for state, result in zip(ENDS, by_seed(run), strict=True))


def test_a_job_in_any_other_state_is_awaited_and_so_is_a_silent_controller(bench, stand_in):
    states = OTHERS.split()
    stand_in(listing(states), "down", listing(["TIMEOUT"] * len(states)))
    run = bench(*SLURM, f"backend.seed=range({len(states)})")
    assert [result["status"] for result in run.results] == ["timeout"] * len(states)
    assert "is SUSPENDED" in run.err and "squeue failed" in run.err and "RUNNING" not in run.err


def test_a_job_that_squeue_has_forgotten_has_ended(bench, stand_in):
    stand_in("", accounts="77_0|OUT_OF_MEMORY|node\\n77_1|CANCELLED by 0|node")
    lost, cancelled, unknown = by_seed(bench(*SLURM, "backend.seed=range(3)"))
    assert lost["status"] == "out_of_memory"
    assert "as CANCELLED" in cancelled["error"]["message"] and "as UNKNOWN" in unknown["error"]["message"]


def test_the_launchers_keys_are_filled_in_for_each_point(bench, stand_in):
    scripts = stand_in("77|TIMEOUT|None\n")
    keys = ("hydra.launcher.name=${backend.model}", "hydra.launcher.cpus_per_task=${backend.intra_op_num_threads}")
    bench(*SLURM, *keys, "backend.intra_op_num_threads=1,2")
    words = scripts.read_text().split()
    assert words.count("--job-name=m") == 2 and {"--cpus-per-task=1", "--cpus-per-task=2"} <= set(words)


@pytest.mark.parametrize(
    ("key", "said"), [("name=${backend.modle}", "backend.modle"), ("nodes=${backend.model}", '"nodes"')]
)
def test_a_wrong_interpolation_is_refused_before_any_job(bench, stand_in, key, said):
    scripts = stand_in()
    run = bench(*SLURM, f"hydra.launcher.{key}")
    assert (run.code, scripts.exists()) == (2, False) and said in run.err


@pytest.mark.parametrize(
    ("chosen", "count", "seen"), [("3,2", None, "3,2"), (None, None, None), ("3,2", 1, "3"), ("", 1, "")]
)
@pytest.mark.slow
def test_a_local_job_sees_the_gpus_that_the_user_chose(bench, tmp_path, monkeypatch, chosen, count, seen):
    """The worker's interpreter is a script that notes what it was given."""
    python = tmp_path / "python"
    python.write_text(f'#!/bin/sh\necho "${{CUDA_VISIBLE_DEVICES-None}}" > {tmp_path}/seen\n')
    python.chmod(0o755)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if chosen is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", chosen)
    local = ("hydra/launcher=submitit_local", f"hydra.launcher.gpus_per_node={json.dumps(count)}")
    run = bench("-m", *local, "backend.model=m", f"launcher.python={python}", "hydra.launcher.mem_gb=1")
    assert (tmp_path / "seen").read_text() == f"{seen}\n", run.err
    assert "hydra.launcher.mem_gb does not apply" in run.err

"""Sweeps on a real Slurm, which these tests start."""

import json
import signal
import subprocess
import time
from datetime import UTC, datetime

import pytest
from support import slurm as cluster
from support.commands import BENCH, QUICK, Outcome, wait_for

pytestmark = [pytest.mark.slow, pytest.mark.skipif(bool(cluster.why_not()), reason=f"no Slurm: {cluster.why_not()}")]
TOKEN = "hf_NotARealToken9876543210"
ENDLESS = "scenario.iterations=100000"
LONG = "scenario.iterations=100"
WHOLE_NODE = "hydra.launcher.cpus_per_task=4"
CODE = """
import os, time

def make(n=0):
    def call():
        with open("journal", "a") as journal:
            print(os.getpid(), file=journal)
        time.sleep(0.1)
    return call
"""


@pytest.fixture(scope="module")
def slurm():
    with cluster.running() as started:
        yield started


class Sweep:
    """A command in progress. Each call of its model takes 0.1 s, and notes its process in a journal."""

    def __init__(self, slurm, folder, overrides):
        self._slurm, self._folder = slurm, folder
        (folder / "work.py").write_text(CODE)
        model = ("model=custom", "backend=python", "model.factory=work.py:make")
        words = [BENCH, "-m", "hydra/launcher=submitit_slurm", *model, *QUICK, *overrides, "output_dir=out"]
        with (folder / "stdout").open("w") as out, (folder / "stderr").open("w") as err:
            self.process = subprocess.Popen(words, cwd=folder, env=slurm.env, stdout=out, stderr=err)

    def said(self):
        return (self._folder / "stderr").read_text()

    def calls(self):
        journal = self._folder / "journal"
        return journal.read_text().split() if journal.exists() else []

    def measuring(self):
        """The job, once it is past its warm-up."""
        wait_for(lambda: len(self.calls()) > 5 or self.process.poll() is not None)
        assert self.process.poll() is None, self.said()
        return next(job for job, state in self._slurm.jobs().items() if state == "RUNNING")

    def ended(self):
        code = self.process.wait(300)
        return Outcome(code, (self._folder / "stdout").read_text(), self.said(), self._folder / "out")


@pytest.fixture
def sweep(slurm, tmp_path):
    started = []

    def start(*overrides):
        started.append(Sweep(slurm, tmp_path, overrides))
        return started[-1]

    yield start
    for one in started:
        one.process.kill()
        one.process.wait()
    slurm("scancel", "--me")
    wait_for(lambda: not slurm.jobs())


def stored(outcome):
    """The status of every result, replaced ones included."""
    return sorted(json.loads(path.read_text())["status"] for path in outcome.folder.rglob("result*.json"))


def test_a_sweep_is_one_array_and_resume_measures_only_what_is_new(slurm, sweep, tmp_path):
    secret = f"launcher.env.MY_TOKEN={TOKEN}"
    first = sweep(secret, "model.kwargs.n=1,2", "hydra.launcher.name=whole")
    run = first.ended()
    assert run.code == 0 and "2 points (2 ok)" in run.out, run.err
    jobs = slurm("squeue", "--states=all", "--name=whole", "--noheader", "--format=%F %T").splitlines()
    assert len(jobs) == 2 and len(set(jobs)) == 1 and jobs[0].endswith("COMPLETED")

    run = sweep(secret, "model.kwargs.n=1,2,3", "resume=true", "hydra.launcher.name=n${model.kwargs.n}").ended()
    assert run.code == 0 and "3 points (3 ok)" in run.out, run.err
    assert stored(run) == ["ok"] * 3 and len(set(first.calls())) == 3
    assert {"n1", "n2", "n3"} <= set(slurm("squeue", "--states=all", "--format=%j").split())
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and TOKEN.encode() in path.read_bytes()]


def test_cancelled_jobs_are_rows_whether_they_ran_or_waited(slurm, sweep):
    started = sweep(ENDLESS, WHOLE_NODE, "model.kwargs.n=1,2")
    slurm("scancel", started.measuring().partition("_")[0])
    run = started.ended()
    assert (run.code, stored(run)) == (1, ["crashed", "crashed"])
    assert all("ended as CANCELLED" in result["error"]["message"] for result in run.results)


def test_a_suspended_job_is_awaited_and_its_pause_is_in_no_sample(slurm, sweep):
    started = sweep(LONG, "scenario.trials=2")
    job = started.measuring()
    wait_for(lambda: len(set(started.calls())) == 2)
    slurm("scontrol", "suspend", job)
    wait_for(lambda: f"Job {job} is SUSPENDED" in started.said())
    time.sleep(3)  # Slurm takes a moment to stop the processes
    resumed = datetime.now(UTC)
    slurm("scontrol", "resume", job)
    run = started.ended()
    kept, repeated = (datetime.fromisoformat(trial["started_at"]) for trial in run.ok["trials"])
    assert kept < resumed < repeated
    assert stored(run) == ["ok"]


def test_a_requeued_job_is_awaited_even_while_it_is_held(slurm, sweep):
    started = sweep(LONG)
    job = started.measuring()
    slurm("scontrol", "requeuehold", job)
    wait_for(lambda: "held" in started.said().lower())
    slurm("scontrol", "release", job)
    run = started.ended()
    assert (run.code, stored(run), len(set(started.calls()))) == (0, ["ok"], 2), run.err


def test_a_preempted_job_is_a_row(slurm, sweep):
    started = sweep(ENDLESS, WHOLE_NODE)
    started.measuring()
    slurm("sbatch", "--partition=urgent", "--wrap=true")
    run = started.ended()
    assert (run.code, stored(run)) == (1, ["crashed"])
    assert "ended as PREEMPTED" in run.err and "resume=true" in run.err


def test_a_job_that_preemption_requeues_gives_its_result(slurm, sweep):
    """The point takes longer than the grace time, and than Slurm takes to notice its end."""
    started = sweep("scenario.iterations=450", WHOLE_NODE, "hydra.launcher.partition=patient")
    job = started.measuring()
    slurm("sbatch", "--partition=urgent", "--wrap=true")
    run = started.ended()
    assert (run.code, stored(run)) == (0, ["ok"]), run.err
    assert "Restarts=1" in slurm("scontrol", "show", "job", job)


def test_the_time_limit_gives_a_timeout_with_submitits_warning_and_without(sweep):
    """`n` is the seconds of warning. Slurm's shortest limit is a minute."""
    limit = ("hydra.launcher.timeout_min=1", "hydra.launcher.signal_delay_s=${model.kwargs.n}")
    run = sweep(ENDLESS, *limit, "model.kwargs.n=0,20", "launcher.share_device=true").ended()
    assert (run.code, stored(run)) == (1, ["timeout", "timeout"]), run.out
    warned, ended = (result["error"]["message"] for result in run.results)
    assert "warning" in warned and "ended as TIMEOUT" in ended
    assert "hydra.launcher.timeout_min" in warned and "hydra.launcher.timeout_min" in ended


def test_a_job_that_may_pass_its_time_limit_is_requeued(slurm, sweep):
    limit = ("hydra.launcher.timeout_min=1", "hydra.launcher.signal_delay_s=55", "hydra.launcher.max_num_timeout=1")
    started = sweep(ENDLESS, *limit)
    job = started.measuring()
    run = started.ended()
    assert (run.code, stored(run)) == (1, ["timeout"]) and "warning" in run.result["error"]["message"], run.err
    assert "Restarts=1" in slurm("scontrol", "show", "job", job)


def test_an_interrupt_cancels_the_jobs(slurm, sweep):
    started = sweep(ENDLESS, WHOLE_NODE, "model.kwargs.n=1,2")
    started.measuring()
    started.process.send_signal(signal.SIGTERM)
    run = started.ended()
    assert run.code == 130 and "resume=true" in run.err
    wait_for(lambda: not slurm.jobs(), 30)
    assert stored(run) == []


def test_what_sbatch_refuses_is_an_error(sweep):
    run = sweep("hydra.launcher.partition=absent").ended()
    assert run.code == 1 and "could not be submitted" in run.err and "Traceback" not in run.err
    assert "partition" in run.err.splitlines()[-1]


def test_a_job_that_cannot_start_names_its_log(sweep):
    run = sweep("hydra.launcher.setup=['exit 3']").ended()
    assert (run.code, stored(run)) == (1, ["crashed"])
    assert "ended as FAILED" in run.err and "_log.err" in run.result["error"]["message"]

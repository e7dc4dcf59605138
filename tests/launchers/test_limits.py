import os

import pytest
from support.commands import QUICK

from steadybench.core.errors import ConfigError, PointFailure
from steadybench.launchers.interpreter import Interpreter
from steadybench.system import cpu

JOBS = "support.rank_jobs"
MIB = 2**20


@pytest.fixture
def run(bench, known):
    return lambda *overrides: bench(*known, *QUICK, "backend.device=cpu", *overrides).result


@pytest.mark.slow
def test_the_memory_limit_is_on_the_real_peak(run):
    spike = "model.overrides.spike_mib=200"
    peak = run(spike)["metrics"]["memory.peak"]["value"]
    assert run(spike, f"launcher.memory_limit={round(peak + 40 * MIB)}")["status"] == "ok"
    over = run(spike, f"launcher.memory_limit={round(peak - 60 * MIB)}")
    assert over["status"] == "out_of_memory" and "of resident memory, past" in over["error"]["message"]


@pytest.mark.slow
def test_a_runaway_call_is_refused_its_memory(run):
    result = run("model.overrides.spike_mib=4096", "launcher.memory_limit=1GiB")
    assert result["status"] == "out_of_memory"
    assert "launcher.memory_limit=1024MiB" in result["error"]["message"]
    if len(cpu.allowed_cores()) <= 8:  # the cap leaves room for each core's thread
        assert "asked for far more" in result["error"]["message"]


def test_a_runaway_load_is_stopped_before_it_ends(start, known):
    with (
        pytest.raises(PointFailure) as caught,
        start(*known, "launcher.memory_limit=700MiB", "launcher.timeout=60") as w,
    ):
        w.ask(f"{JOBS}.hold", mib=700, seconds=600)
    assert caught.value.status == "out_of_memory"


@pytest.mark.slow
def test_the_memory_limit_holds_for_each_rank(run):
    result = run("launcher=torchrun", "model.overrides.spike_mib=700", "launcher.memory_limit=700MiB")
    assert result["status"] == "out_of_memory" and result["error"]["message"].startswith("Rank")


@pytest.mark.slow
def test_cores_are_set_before_any_library_is_imported(run):
    before = os.sched_getaffinity(0)
    result = run(f"launcher.cpu_affinity={max(before)}")
    assert result["environment"]["cpu"]["affinity"] == [max(before)]
    assert result["effective"]["threads"] == 1  # torch counts the cores as it is imported
    assert os.sched_getaffinity(0) == before


def test_a_core_that_is_not_allowed_is_refused(run):
    result = run("launcher.cpu_affinity=9999")
    assert result["status"] == "unsupported" and "core 9999" in result["error"]["message"]


@pytest.fixture
def numactl(tmp_path):
    """The overrides that find a stand-in, which hands its arguments on in a variable. It knows only node 0."""
    program = tmp_path / "numactl"
    program.write_text(
        '#!/bin/sh\nwhile [ "${1#--}" != "$1" ]; do POLICY="$POLICY $1"; shift; done\n'
        'case "$POLICY" in *=7*) echo "node argument 7 is out of range" >&2; exit 1;; esac\n'
        'POLICY="$POLICY" exec "$@"\n'
    )
    program.chmod(0o755)
    return "launcher.numactl=true", f"launcher.env.PATH={tmp_path}"


def test_the_worker_starts_under_numactl(start, known, numactl):
    policy = "launcher.numactl_kwargs={cpunodebind:0,localalloc:true,all:false}"
    with (
        start(*known, *numactl, policy, "launcher.start_method=spawn") as worker,
        open(f"/proc/{worker.pid}/environ") as f,
    ):
        assert "POLICY= --cpunodebind=0 --localalloc" in f.read().split("\0")


def test_numactls_refusal_and_absence_are_explained(experiment, numactl, tmp_path):
    point = experiment("backend.model=any", *numactl, "launcher.numactl_kwargs.membind=7")
    with pytest.raises(PointFailure, match="--membind=7: node argument 7 is out of range"):
        Interpreter.of(point)
    (tmp_path / "numactl").unlink()
    with pytest.raises(PointFailure, match="apt install numactl"):
        Interpreter.of(point)


@pytest.mark.parametrize(
    "override",
    [
        "memory_limit=8",
        "memory_limit=lots",
        "cpu_affinity=-1",
        "numactl_kwargs.membnid=0",
        "numactl_kwargs.localalloc=0",
        "device_isolation_action=stop",
    ],
)
def test_wrong_values_are_refused(experiment, override):
    with pytest.raises(ConfigError, match="is not valid"):
        experiment("backend.model=any", f"launcher.{override}")


def test_keys_that_would_do_nothing_are_not_passed_over(experiment):
    assert "binds nothing" in experiment("backend.model=any", "launcher.numactl=true").refusal
    both = ("launcher.numactl=true", "launcher.numactl_kwargs.physcpubind=0", "launcher.cpu_affinity=0")
    assert "Keep one" in experiment("backend.model=any", *both).refusal
    idle = experiment(
        "backend.model=any", "launcher.numactl_kwargs.membind=0", "launcher.device_isolation_action=error"
    )
    assert [notice["code"] for notice in idle.notices] == ["not_applicable"] * 2

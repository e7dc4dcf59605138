import os
import signal
import subprocess
from pathlib import Path

import psutil
import pytest
from support.commands import BENCH, QUICK, Family, Outcome, wait_for, warning
from support.nodes import side_by_side, two_nodes

from steadybench.core.errors import ConfigError, PointFailure
from steadybench.launchers.base import Launchers
from steadybench.system import cpu

JOBS = "support.rank_jobs"


def test_every_ranks_samples_and_memory_are_kept(bench, known):
    outcome = bench(*known, *QUICK, "launcher=torchrun", "backend.device=cpu")
    result = outcome.ok
    ranks = result["trials"][0]["ranks"]
    assert [(rank["rank"], len(rank["calls"])) for rank in ranks] == [(0, 2), (1, 2)]
    assert result["metrics"]["memory.peak"]["value"] == max(rank["memory"]["memory.peak"][0] for rank in ranks)
    assert result["effective"]["world_size"] == 2
    assert result["effective"]["threads"] <= max(1, cpu.describe()["available_cores"] // 2)
    assert "whole copy" in warning(result, "replicas")


def test_ranks_answer_one_job_after_another_on_loopback_only(start, known):
    events, secret = [], "hf_" + "s3cr3t" * 5
    with start(*known, "launcher=torchrun", f"backend.model_kwargs.token={secret}", report=events.append) as worker:
        seen = worker.ask(f"{JOBS}.start")
        processes = [psutil.Process(pid) for pid in (*(rank["pid"] for rank in seen), worker._agent.pid)]
        listening = [c.laddr.ip for p in processes for c in p.net_connections() if c.status == psutil.CONN_LISTEN]
        assert listening and set(listening) == {"127.0.0.1"}
        assert not any(secret in str((process.cmdline(), process.environ())) for process in processes)
        first, second = worker.ask(f"{JOBS}.tokens")
    assert first == second
    assert [(rank["env"]["RANK"], rank["env"]["WORLD_SIZE"]) for rank in seen] == [("0", "2"), ("1", "2")]
    assert [event.phase for event in events].count("loading") == 1
    assert not any(process.is_running() for process in processes)


@pytest.mark.parametrize(
    ("fault", "status", "words"),
    [
        ("raise", "error", "the model gave up"),
        ("segfault", "crashed", "SIGSEGV"),
        ("kill", "crashed", "SIGKILL"),
        ("allocate", "out_of_memory", "Out of memory"),
    ],
)
@pytest.mark.slow
def test_a_failed_rank_ends_the_point_with_its_own_error(start, known, fault, status, words):
    with (
        pytest.raises(PointFailure, match=f"Rank 1: .*{words}") as caught,
        start(*known, "launcher=torchrun") as worker,
    ):
        pids = [rank["pid"] for rank in worker.ask(f"{JOBS}.start")]
        worker.ask(f"{JOBS}.fail_on", rank=1, fault=fault)
    assert caught.value.status == status
    assert not any(map(psutil.pid_exists, [*pids, worker._agent.pid]))


@pytest.mark.slow
def test_a_timeout_stops_every_rank(start, known):
    with pytest.raises(PointFailure) as caught, start(*known, "launcher=torchrun", "launcher.timeout=2") as worker:
        worker.ask(f"{JOBS}.start")
        worker.ask(f"{JOBS}.fail_on", rank=1, fault="hang")
    assert caught.value.status == "timeout"
    assert not any(psutil.pid_exists(process.pid) for process in (*worker.ranks, worker._agent))


def test_the_interface_is_the_one_named(bench, known):
    outcome = bench(*known, *QUICK, "launcher=torchrun", "backend.device=cpu", "launcher.socket_ifname=absent0")
    assert "absent0" in outcome.result["error"]["message"]


@pytest.mark.parametrize("backend", ["c10d", "static"])
@pytest.mark.slow
def test_two_nodes_meet_for_each_trial_and_both_get_every_rank(start, experiment, known, backend):
    shared = (*known, *two_nodes(), f"launcher.rdzv_backend={backend}", "launcher.rdzv_id=ours")
    points = [experiment(*shared, f"launcher.rdzv_configs.rank={node}") for node in (0, 1)]
    workers = [[start(point), start(point)] for point in points]

    def node(trials):
        found = []
        for worker in trials:
            with worker:
                found.append([rank["env"] for rank in worker.ask(f"{JOBS}.start")])
        return found

    first, second = side_by_side(node, *workers)
    assert first == second
    for trial in first:
        assert [(env["RANK"], env["GROUP_RANK"], env["LOCAL_RANK"]) for env in trial] == [tuple("000"), tuple("110")]
        assert trial[0]["TORCHELASTIC_RUN_ID"] == "ours"


@pytest.mark.parametrize(("rank", "fault", "words"), [(0, "raise", "the model gave up"), (1, "segfault", "SIGSEGV")])
@pytest.mark.slow
def test_a_rank_that_fails_on_one_node_is_named_on_both(start, known, rank, fault, words):
    def node(worker):
        with pytest.raises(PointFailure, match=f"Rank {rank}: .*{words}") as caught, worker:
            worker.ask(f"{JOBS}.start")
            worker.ask(f"{JOBS}.fail_on", rank=rank, fault=fault)
        return caught.value.status

    shared = (*known, *two_nodes())
    first, second = side_by_side(node, start(*shared), start(*shared))
    assert first == second


def test_nodes_that_run_different_points_are_told_so(start, known):
    def node(worker):
        with pytest.raises(PointFailure, match=r"differ in backend\.seed"), worker:
            worker.ask(f"{JOBS}.start")

    shared = (*known, *two_nodes())
    side_by_side(node, start(*shared), start(*shared, "backend.seed=1"))


def test_two_live_workers_cannot_span_nodes(experiment, known, tmp_path, monkeypatch):
    monkeypatch.delenv("PYTEST_CURRENT_TEST")
    point, log, launchers = experiment(*known, *two_nodes()), tmp_path / "log", Launchers(many=True)
    with launchers.start(point, log), pytest.raises(PointFailure, match="compare"):
        launchers.start(point, log)


def test_a_node_that_waits_alone_gives_up(bench, known):
    result = bench(*known, "backend.device=cpu", *two_nodes(), "launcher.rdzv_timeout=1").result
    assert result["status"] == "timeout" and "did not meet" in result["error"]["message"]


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        (["launcher.max_nodes=2"], "Set both"),
        (["launcher.min_nodes=2"], "rdzv_endpoint=HOST:PORT"),
        (["launcher.min_nodes=2", "launcher.rdzv_endpoint=localhost:1", "launcher.rdzv_backend=static"], "rank"),
        (["backend.device=cuda:1"], "device_ids"),
    ],
)
def test_what_cannot_work_is_refused(experiment, overrides, words):
    assert words in experiment("backend.model=any", "launcher=torchrun", *overrides).refusal


@pytest.mark.parametrize("override", ["rdzv_endpoint=a:b", "rdzv_configs.rnak=1", "rdzv_timeout=0", "nproc_per_node=0"])
def test_wrong_values_are_refused(experiment, override):
    with pytest.raises(ConfigError, match="is not valid"):
        experiment("backend.model=any", "launcher=torchrun", f"launcher.{override}")


@pytest.mark.slow
def test_two_commands_run_as_two_nodes_into_one_folder(llama, tmp_path):
    family = Family()
    words = [BENCH, f"backend.model={llama}", "backend.device=cpu", "backend.tp_plan=auto", "scenario.new_tokens=2"]
    words += [*QUICK, *two_nodes(), "scenario.trials=2", f"output_dir={tmp_path}"]
    done = side_by_side(lambda _: subprocess.run(words, env=family.env, capture_output=True, timeout=600), 0, 1)
    assert [node.returncode for node in done] == [0, 0], done
    result = Outcome(0, "", "", tmp_path).ok
    assert [[rank["rank"] for rank in trial["ranks"]] for trial in result["trials"]] == [[0, 1], [0, 1]]
    assert result["effective"]["sharded_modules"] > 0
    assert not family.alive()


@pytest.mark.slow
def test_nothing_outlives_a_killed_parent(known, tmp_path):
    family, journal, temporary = Family(), tmp_path / "journal", tmp_path / "tmp"
    temporary.mkdir()
    words = [BENCH, *known, "launcher=torchrun", "backend.device=cpu", f"output_dir={tmp_path / 'out'}"]
    words += ["model.overrides.fault=hang", f"model.overrides.journal={journal}"]
    parent = subprocess.Popen(words, env=family.env | {"TMPDIR": str(temporary)})
    wait_for(lambda: journal.exists() and len(journal.read_text().splitlines()) == 2, 300)
    os.kill(parent.pid, signal.SIGKILL)
    parent.wait()
    wait_for(lambda: not family.alive(), 30)
    assert not [path for path in Path(temporary).iterdir() if not path.name.startswith("torchinductor")]

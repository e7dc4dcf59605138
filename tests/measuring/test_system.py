import os
import subprocess
import sys

import pytest
from support.commands import QUICK, warning

from steadybench.measure import meters
from steadybench.system import cgroup, cpu, environment


@pytest.fixture
def groups(tmp_path, monkeypatch):
    def lay_out(membership, files):
        for name, text in {**files, "membership": membership}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        monkeypatch.setattr(cgroup, "ROOT", tmp_path)
        monkeypatch.setattr(cgroup, "MEMBERSHIP", tmp_path / "membership")

    return lay_out


def test_the_tightest_v2_limit_binds(groups):
    files = {"a/b/cpu.max": "max 100000", "a/cpu.max": "50000 100000", "a/b/memory.max": "max", "a/memory.max": "4096"}
    groups("0::/a/b\n", files | {"a/b/memory.events": "oom 3\noom_kill 2\n", "a/b/cpu.stat": "throttled_usec 1500000"})
    assert cpu.describe()["available_cores"] == 0.5
    assert (cgroup.memory_limit(), cgroup.oom_kills(), cgroup.throttled_seconds()) == (4096, 2, 1.5)


def test_v1_limits_inside_a_container(groups):
    files = {"cpu/cpu.cfs_quota_us": "150000", "cpu/cpu.cfs_period_us": "100000"}
    groups("2:cpu,cpuacct:/docker/x\n1:memory:/docker/x\n", files | {"memory/memory.limit_in_bytes": str(2**63 - 4096)})
    assert (cgroup.cpu_quota(), cgroup.memory_limit()) == (1.5, None)


def test_a_quota_further_out_throttles_too(groups):
    groups("0::/pod/box\n", {"pod/box/cpu.stat": "throttled_usec 0", "pod/cpu.stat": "throttled_usec 2000000"})
    assert cgroup.throttled_seconds() == 2


def test_free_memory_is_that_of_the_fullest_group(groups):
    box = {"pod/box/memory.max": "800", "pod/box/memory.stat": "anon 100\nfile 600"}
    groups("0::/pod/box\n", box | {"pod/memory.max": "1000", "pod/memory.stat": "anon 700\nshmem 200\nfile 800"})
    assert (cgroup.memory_limit(), cgroup.free_memory()) == (800, 100)


def test_a_v1_limit_above_the_container_binds(groups):
    stat = "hierarchical_memory_limit 1000\ntotal_rss 300\nshmem 50\ntotal_shmem 100"
    groups("1:memory:/docker/x\n", {"memory/memory.limit_in_bytes": str(2**63 - 4096), "memory/memory.stat": stat})
    assert (cgroup.memory_limit(), cgroup.free_memory()) == (1000, 600)


def test_affinity_limits_the_available_cores(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {0}, raising=False)
    assert cpu.describe()["available_cores"] <= 1


def test_the_working_folders_commit_is_recorded(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert environment.describe()["git"] is None
    (tmp_path / "file").write_text("one")
    for words in ("init -q", "add file", "-c user.name=test -c user.email=test@example.com commit -qm first"):
        subprocess.run(["git", *words.split()], check=True)
    head = subprocess.check_output(["git", "rev-parse", "HEAD"], text=True).strip()
    assert environment.describe()["git"] == {"commit": head, "dirty": False}
    (tmp_path / "file").write_text("two")
    assert environment.describe()["git"]["dirty"]


@pytest.mark.slow
def test_a_really_busy_machine_is_noticed(bench, known):
    spin = "import time\nend = time.time() + 120\nwhile time.time() < end: pass"
    hogs = [subprocess.Popen([sys.executable, "-c", spin]) for _ in range(1 + len(cpu.allowed_cores()) // 3)]
    try:
        result = bench(*known, *QUICK, "scenario.duration=0.6", "model.overrides.token_seconds=0.003").ok
    finally:
        for hog in hogs:
            hog.kill()
            hog.wait()
    assert "Other work took" in warning(result, "busy")


def test_a_probe_that_cannot_work_says_why(live, llama, monkeypatch, tmp_path):
    monkeypatch.setattr(meters, "CLEAR_REFS", tmp_path / "absent" / "clear_refs")
    record = live(f"backend.model={llama}", "scenario.new_tokens=2").finish()
    assert "memory.working" not in record["memory"]
    assert "reset its peak" in record["unavailable"]["memory.working"]

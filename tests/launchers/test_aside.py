"""Work that a measured worker hands to another process, and the cache that keeps its fruit."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from steadybench.compose.composer import Composer
from steadybench.core import cache
from steadybench.core.errors import PointFailure

JOBS = "support.errands"


@pytest.fixture
def start(shared_launcher, tmp_path, monkeypatch):
    monkeypatch.delenv("PYTEST_CURRENT_TEST", raising=False)

    def start(*overrides):
        path = f"+launcher.env.PYTHONPATH={Path(__file__).parents[1]}"
        experiment = Composer().experiment(["backend.model=any", "launcher.start_method=spawn", path, *overrides])
        return shared_launcher.start(experiment, tmp_path / "log", lambda event: None)

    return start


def test_an_errand_runs_in_another_process_without_the_memory_limit(start):
    with start("launcher.memory_limit=100MiB") as worker:
        (found,) = worker.ask(f"{JOBS}.send", errand="allocate", size=150 * 2**20)
        assert found["answer"] not in (worker.pid, os.getpid())
        assert [notice["code"] for notice in found["warnings"]] == ["errand"]
        with pytest.raises(PointFailure, match="memory_limit"):
            worker.ask(f"{JOBS}.allocate", size=150 * 2**20)


def test_a_worker_outlives_an_errand_that_crashes(start):
    with start() as worker:
        (found,) = worker.ask(f"{JOBS}.send", errand="crash")
    assert found["status"] == "crashed" and "SIGSEGV" in found["answer"]


def test_an_entry_is_built_once_and_whole(tmp_path, monkeypatch):
    monkeypatch.setenv("STEADYBENCH_CACHE", str(tmp_path))
    built = []

    def fail(folder):
        (folder / "half").touch()
        raise RuntimeError

    def build(folder):
        built.append((folder / "whole").touch())

    with pytest.raises(RuntimeError):
        cache.entry("kind", {"a": 1}, fail)
    with ThreadPoolExecutor(4) as pool:
        (folder,) = set(pool.map(lambda _: cache.entry("kind", {"a": 1}, build), range(4)))
    assert len(built) == 1 and os.listdir(folder) == ["whole"]
    assert cache.entry("kind", {"a": 2}, build) != folder


def test_a_cache_that_cannot_be_written_names_the_way_out(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("STEADYBENCH_CACHE", str(tmp_path / "file"))
    with pytest.raises(PointFailure, match="Set STEADYBENCH_CACHE"):
        cache.entry("kind", 1, print)

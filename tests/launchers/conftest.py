from pathlib import Path
from types import SimpleNamespace

import pytest
from support.commands import QUICK

from steadybench.compose.composer import Composer
from steadybench.launchers import base
from steadybench.launchers.base import Launchers


@pytest.fixture(autouse=True)
def one_server(monkeypatch, shared_launcher):
    """Ranks come from the shared fork server too, and can import support/rank_jobs.py."""
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]))
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    borrowed = SimpleNamespace(fork=shared_launcher.servers.fork, close=lambda: None)
    monkeypatch.setattr(base, "ForkServers", lambda: borrowed)


@pytest.fixture
def experiment():
    return lambda *overrides: Composer().experiment(["backend.device=cpu", *QUICK, *map(str, overrides)])


@pytest.fixture
def start(experiment, tmp_path, monkeypatch, shared_launcher):
    """A live worker, for a `with` block. It takes overrides, or an experiment."""

    def begin(*overrides, report=lambda event: None):
        monkeypatch.delenv("PYTEST_CURRENT_TEST", raising=False)
        point = experiment(*overrides) if isinstance(overrides[0], str) else overrides[0]
        assert not point.refusal
        launcher = shared_launcher if point.launcher.name == "process" else Launchers(many=True)
        return launcher.start(point, tmp_path / "worker.log", report)

    return begin

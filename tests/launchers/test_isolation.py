import pynvml
import pytest
from support import driver
from support.commands import QUICK, warning

from steadybench.launchers import isolation
from steadybench.launchers.isolation import Isolation

HOST_PID = 5_000_000  # above any that Linux gives out


@pytest.fixture
def gpu(monkeypatch):
    """A stand-in GPU, whose processes are what `gpu.pids()` returns. Workers still run on the CPU."""
    driver.install(monkeypatch, card := driver.Gpu("GPU-a"))
    monkeypatch.setattr(isolation, "devices_of", lambda experiment: ["GPU-a"])
    return card


@pytest.fixture
def run(bench, known):
    return lambda *more: bench(*known, *QUICK, "backend.device=cpu", "launcher.device_isolation=true", *more).result


def ours():
    return [watch._pid for watch in Isolation._live]


@pytest.mark.slow
def test_a_gpu_that_only_the_worker_holds_is_fine(run, gpu):
    gpu.pids = ours
    assert run("launcher.device_isolation_action=error")["status"] == "ok"


@pytest.mark.parametrize("launcher", ["process", "torchrun"])
@pytest.mark.slow
def test_another_process_warns_or_fails(run, gpu, launcher):
    gpu.pids = lambda: [*ours(), HOST_PID]
    warned = run(f"launcher={launcher}")
    assert warned["status"] == "ok" and f"pid {HOST_PID}" in warning(warned, "device_shared")
    failed = run(f"launcher={launcher}", "launcher.device_isolation_action=error")
    assert failed["status"] == "error" and f"pid {HOST_PID}" in failed["error"]["message"]


@pytest.mark.slow
def test_a_process_that_came_during_the_last_call_is_seen(run, gpu, tmp_path):
    journal = tmp_path / "journal"
    journal.touch()
    gpu.pids = lambda: ours() + [HOST_PID] * (len(journal.read_text().splitlines()) >= 4)
    assert warning(run(f"model.overrides.journal={journal}", "scenario.memory=false"), "device_shared")


@pytest.mark.parametrize(
    ("before", "after", "workers", "shared"),
    [([], [1], 1, False), ([], [1, 2], 1, True), ([1], [1], 1, True), ([], [1, 2], 2, False), ([1], [2], 1, False)],
)
def test_under_the_hosts_numbers_each_worker_accounts_for_one(experiment, gpu, before, after, workers, shared):
    gpu.pids = lambda: [HOST_PID + pid for pid in before]
    watches = [Isolation(experiment("backend.model=any"), pid) for pid in range(100, 100 + workers)]
    gpu.pids = lambda: [HOST_PID + pid for pid in after]
    found = watches[0].check()
    for watch in watches:
        watch.close()
    assert bool(found) == shared


def test_a_driver_that_will_not_say_is_not_taken_for_an_empty_gpu(run, gpu):
    def refuse():
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NO_PERMISSION)

    gpu.pids = refuse
    assert "cannot tell" in warning(run(), "device_shared")


def test_a_driver_that_hides_even_the_worker_is_no_pass(run, gpu):
    assert "cannot tell" in warning(run(), "device_shared")
    failed = run("launcher.device_isolation_action=error")
    assert failed["status"] == "error" and "cannot tell" in failed["error"]["message"]


def test_it_is_noted_on_a_cpu(run):
    assert "launcher.device_isolation does not apply" in warning(run(), "not_applicable")

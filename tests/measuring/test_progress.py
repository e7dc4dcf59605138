"""What is said while a point runs, and what its load waits for."""

import io
import time
from types import SimpleNamespace

import pytest

from steadybench.engines.pytorch import base
from steadybench.measure import loop
from steadybench.measure.clocks import Clock
from steadybench.measure.session import Progress
from steadybench.views.progress import Display


@pytest.mark.parametrize("own, told", [(1.0, 1), (4.0, 0)], ids=["crowded", "busy with our own threads"])
def test_busy_cores_are_told_once_while_the_calls_go_on(monkeypatch, own, told):
    use = {"cores": 2, "wall": 2.0, "own": own, "busy": 4.0, "stolen": 0.0, "throttled": None}
    monkeypatch.setattr(loop, "CpuWatch", lambda: SimpleNamespace(use=lambda: use))
    stream = io.StringIO()
    timed = loop.Loop(lambda: {"latency": 1.0}, Display(stream).progress)
    for _ in range(2):
        timed.measure(3, 0)
    assert stream.getvalue().count("Other work is taking 1.5 cores") == told


def test_a_second_worker_repeats_no_line():
    stream = io.StringIO()
    display = Display(stream)
    for phase in ("importing libraries", "measuring", "importing libraries"):
        display.progress(Progress(phase))
    assert stream.getvalue() == "importing libraries ...\nmeasuring ...\n"


def test_the_load_waits_for_every_device_of_the_loaded_model(live, llama, monkeypatch):
    class Waiting(Clock):
        def __init__(self, devices):
            super().__init__()
            self.devices = devices

        def synchronize(self):
            if "second" in self.devices and not waited:
                waited.append(time.sleep(1))

    waited = []
    monkeypatch.setattr(base.TorchEngine, "clock", lambda engine: Waiting([*engine.devices(), "second"]))
    assert live(f"backend.model={llama}", "scenario.method=forward").finish()["load"] >= 1

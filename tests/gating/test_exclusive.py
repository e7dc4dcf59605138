"""Sides that cannot be alive at once, because each needs something whole."""

import json
import shutil
from pathlib import Path

import pynvml
import pytest
from support import driver, known_model
from support.driver import Gpu

from steadybench.compose.composer import Composer
from steadybench.studies import match

EXCLUSIVE = pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS
JEALOUS = """
def _on_prompt(self, input_ids):
    import fcntl
    if not self.prefills:
        self.device_lock = open(self.config.journal, "w")
        try:
            fcntl.flock(self.device_lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise RuntimeError("CUDA error: CUDA-capable device(s) is/are busy or unavailable")
    self.prefills += 1
KnownForCausalLM._on_prompt = _on_prompt
"""


@pytest.mark.parametrize(("devices", "apart"), [((1, 1), True), ((0, 0), False), ((0, 1), False)])
def test_only_an_exclusive_gpu_that_both_need_keeps_them_apart(monkeypatch, devices, apart):
    driver.install(monkeypatch, Gpu("GPU-a"), Gpu("GPU-b", EXCLUSIVE))
    sides = [Composer().experiment(["backend.model=any", f"backend.device_ids={index}"]) for index in devices]
    assert ("exclusive mode" in match.why_apart(sides)) == apart


@pytest.mark.parametrize(
    ("driver_tells", "why"),
    [(True, "exclusive mode"), pytest.param(False, "busy or unavailable", marks=pytest.mark.slow)],
)
def test_equal_sides_on_an_exclusive_device_alternate(bench, known, tmp_path, monkeypatch, driver_tells, why):
    if driver_tells:
        driver.install(monkeypatch, Gpu("GPU-a", EXCLUSIVE))
    folder = shutil.copytree(known[0].partition("=")[2], tmp_path / "jealous")
    (folder / "known_model.py").write_text(Path(known_model.__file__).read_text() + JEALOUS)
    shared = (f"backend.model={folder}", f"model.overrides.journal={tmp_path / 'device'}", "scenario.method=forward")
    outcome = bench("gate", *known, *shared, "--candidate=", "--metric=memory.weights", "--json", tmp_path / "v.json")
    assert outcome.code == 0, outcome.out
    warnings = {each["code"]: each["message"] for each in json.loads((tmp_path / "v.json").read_text())["warnings"]}
    assert why in warnings["alternating"]
    assert json.loads(next(outcome.folder.rglob("pair-0001.json")).read_text())["mode"] == "alternating"

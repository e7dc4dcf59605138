import pynvml
import pytest
from support import driver
from support.driver import Gpu

from steadybench.launchers.interpreter import devices_of
from steadybench.system import gpus


@pytest.mark.parametrize(
    ("choice", "exclusive"),
    [("backend.device_ids=0", False), ("backend.device_ids=1", True), ("backend.device=cpu", False)],
)
def test_an_exclusive_gpu_counts_when_the_point_would_use_it(experiment, monkeypatch, choice, exclusive):
    driver.install(monkeypatch, Gpu("GPU-a"), Gpu("GPU-b", pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS))
    assert gpus.is_exclusive(devices_of(experiment("backend.model=any", "backend.device=null", choice))) == exclusive

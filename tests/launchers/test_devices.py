import sys
from importlib.machinery import ModuleSpec
from types import SimpleNamespace

import pynvml
import pytest
from support import driver
from support.driver import Gpu

from steadybench.launchers.interpreter import device_variables, devices_of
from steadybench.launchers.isolation import Isolation
from steadybench.system import gpus


@pytest.mark.parametrize(
    ("choice", "exclusive"),
    [("backend.device_ids=0", False), ("backend.device_ids=1", True), ("backend.device=cpu", False)],
)
def test_an_exclusive_gpu_counts_when_the_point_would_use_it(experiment, monkeypatch, choice, exclusive):
    driver.install(monkeypatch, Gpu("GPU-a"), Gpu("GPU-b", pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS))
    assert gpus.is_exclusive(devices_of(experiment("backend.model=any", "backend.device=null", choice))) == exclusive


def test_an_empty_choice_of_gpus_allows_none(experiment, monkeypatch):
    driver.install(monkeypatch, Gpu("GPU-a"))
    point = experiment("backend.model=any", "backend.device=null", "backend.device_ids=0")
    assert devices_of(point) == ["GPU-a"]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert devices_of(point) == ["cpu"]
    assert device_variables(point.backend, {"CUDA_VISIBLE_DEVICES": ""})["CUDA_VISIBLE_DEVICES"] == "-1"


@pytest.mark.parametrize(
    ("choice", "seen"),
    [
        (None, ["GPU-aa", "MIG-x", "MIG-y"]),
        ("MIG-y", ["MIG-y"]),
        ("1,0", ["MIG-x", "GPU-aa"]),
        ("GPU-b, GPU-a", ["MIG-x", "GPU-aa"]),
        ("0,-1,1", ["GPU-aa"]),
        ("NoDevFiles", []),
    ],
)
def test_gpus_and_their_mig_instances_are_chosen_as_cuda_does(monkeypatch, choice, seen):
    driver.install(
        monkeypatch, Gpu("GPU-aa"), Gpu("GPU-bb", partitions=[Gpu("MIG-x", memory=5), Gpu("MIG-y", memory=5)])
    )
    found = gpus.visible({} if choice is None else {"CUDA_VISIBLE_DEVICES": choice})
    assert [(gpu["uuid"], gpu["memory"] == 5) for gpu in found] == [(uuid, uuid.startswith("MIG")) for uuid in seen]


@pytest.fixture
def rocm(tmp_path, monkeypatch):
    """The kernel's files for a processor and three AMD GPUs, the second closed to us. Returns torch's ROCm library."""
    files = {"nodes/0/properties": "simd_count 0\n", "dri/renderD1": "", "dri/renderD10": "", "lib/libtorch_hip.so": ""}
    for node in (1, 2, 10):
        files[f"nodes/{node}/properties"] = (
            f"simd_count 8\ndevice_id 29857\ndrm_render_minor {node}\nunique_id {node}\n"
        )
        files[f"nodes/{node}/mem_banks/0/properties"] = f"heap_type 1\nsize_in_bytes {node * 2**30}\n"
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    driver.install(monkeypatch)
    monkeypatch.setattr(gpus, "AMD_NODES", tmp_path / "nodes")
    monkeypatch.setattr(gpus, "RENDERERS", tmp_path / "dri")
    spec = ModuleSpec("torch", None, origin=str(tmp_path / "__init__.py"))
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(__spec__=spec))
    return tmp_path / "lib" / "libtorch_hip.so"


def test_amds_gpus_count_when_torch_is_built_for_them(rocm):
    def sizes(**env):
        return [gpu["memory"] // 2**30 for gpu in gpus.visible(env)]

    assert sizes() == [1, 10]
    assert sizes(ROCR_VISIBLE_DEVICES="GPU-000000000000000a") == sizes(CUDA_VISIBLE_DEVICES="1") == [10]
    assert sizes(ROCR_VISIBLE_DEVICES="1,0", HIP_VISIBLE_DEVICES="1") == [1]
    rocm.unlink()
    assert sizes() == []


def test_isolation_says_that_it_cannot_check_an_amd_gpu(rocm, experiment):
    watch = Isolation(experiment("backend.model=any", "backend.device=cuda"), pid=1)
    (notice,) = watch.check()
    watch.close()
    assert notice["code"] == "device_shared" and "cannot tell" in notice["message"]

"""What the real driver says, and that CUDA agrees."""

import os
import subprocess

import pytest
import torch
from support.started import FORWARD

from steadybench.system import gpus

pytestmark = pytest.mark.gpu


def test_the_gpus_are_those_that_torch_sees():
    seen = gpus.visible(os.environ)
    assert sorted(gpu["name"] for gpu in seen) == sorted(
        map(torch.cuda.get_device_name, range(torch.cuda.device_count()))
    )


def test_the_compute_mode_is_that_of_nvidia_smi():
    uuid = gpus.visible(os.environ)[0]["uuid"]
    if torch.version.hip or uuid.startswith("MIG-"):
        pytest.skip("only a whole NVIDIA card has a compute mode")
    mode = subprocess.check_output(["nvidia-smi", "-i", uuid, "--query-gpu=compute_mode", "--format=csv,noheader"])
    assert gpus.is_exclusive([uuid]) == (b"Exclusive" in mode)


def test_an_empty_choice_of_gpus_is_not_overridden(bench_gpu, llama, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert bench_gpu(llama, FORWARD, "backend.device_ids=0").result["status"] == "unsupported"

"""It needs a GPU that is already in exclusive mode (nvidia-smi -c EXCLUSIVE_PROCESS), and must be run alone."""

import os

import pytest

from steadybench.system import gpus

pytestmark = pytest.mark.gpu


def test_equal_sides_alternate_on_a_gpu_in_exclusive_mode(command, llama):
    if not gpus.is_exclusive([gpu["uuid"] for gpu in gpus.visible(os.environ)[:1]]):
        pytest.skip("the GPU is not in exclusive mode")
    run = command("gate", f"backend.model={llama}", "backend.device=cuda", "--candidate=", "--metric=memory.weights")
    assert run.code == 0 and "exclusive mode" in run.out, run.out + run.err

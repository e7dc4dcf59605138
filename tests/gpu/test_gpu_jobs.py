"""submitit's local jobs, on CUDA."""

import pytest
from support.started import FORWARD

pytestmark = pytest.mark.gpu


def test_a_local_job_has_the_gpu_that_the_user_chose(bench_gpu, llama, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    result = bench_gpu(llama, FORWARD, "-m", "hydra/launcher=submitit_local").ok
    assert (result["effective"]["device"], len(result["environment"]["gpus"])) == ("cuda:0", 1)

"""ONNX Runtime's CUDA provider."""

import pytest

pytestmark = pytest.mark.gpu


def test_the_cuda_provider_runs_or_the_point_is_refused(bench_gpu, bert):
    pytest.importorskip("onnx")
    ort = pytest.importorskip("onnxruntime")
    run = bench_gpu(bert, "backend=onnxruntime")
    if "CUDAExecutionProvider" in ort.get_available_providers():
        assert (run.ok["effective"]["provider"], run.ok["effective"]["device"]) == ("CUDAExecutionProvider", "cuda:0")
    else:
        assert run.code == 2 and "onnxruntime-gpu" in run.err

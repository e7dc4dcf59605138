from pathlib import Path

import pytest
from support.commands import QUICK

pytestmark = pytest.mark.gpu
FACTORY = f"model.factory={Path(__file__).parents[1]}/support/factories.py:mlp"


@pytest.mark.parametrize("allocator", ["native", "cudaMallocAsync"])
def test_a_module_and_its_inputs_move_to_the_gpu(bench, allocator):
    options = ("backend.device=cuda", "backend.torch_dtype=float16", "model.kwargs.form=dict", "scenario.drift=true")
    result = bench(
        "model=custom", FACTORY, *options, f"launcher.env.PYTORCH_CUDA_ALLOC_CONF=backend:{allocator}", *QUICK
    ).ok
    values = {name: metric["value"] for name, metric in result["metrics"].items()}
    assert (result["effective"]["device"], result["effective"]["output_dtype"]) == ("cuda:0", "float16")
    assert values["memory.device_peak"] >= values["memory.weights"] and 0 < values["quality.output_error"] < 0.01

import pytest
from support import models
from support.commands import QUICK


@pytest.fixture
def on_gpu(live):
    return lambda folder, *overrides: live("backend.device=cuda", f"backend.model={folder}", *overrides)


@pytest.fixture
def bench_gpu(bench):
    return lambda folder, *overrides: bench("backend.device=cuda", f"backend.model={folder}", *QUICK, *overrides)


@pytest.fixture(scope="session")
def wide(tmp_path_factory):
    """In float32 and with a large batch, it keeps a GPU busy for far longer than the host takes to queue the work."""
    sizes = {"hidden_size": 2048, "intermediate_size": 4096, "num_attention_heads": 16}
    return models.save_llama(tmp_path_factory.mktemp("models") / "wide", **sizes, max_position_embeddings=1024)

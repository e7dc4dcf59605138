import pytest
from support import readers

from steadybench.engines.pytorch.engine import PyTorchEngine


@pytest.fixture(scope="session")
def classifier(tmp_path_factory):
    folder, labels = tmp_path_factory.mktemp("classifier"), ["BAD", "FINE", "GOOD"]
    return readers.save(folder, "BertForSequenceClassification", labels, initializer_range=0.5)


@pytest.fixture(scope="session")
def causal(tmp_path_factory):
    return readers.save(tmp_path_factory.mktemp("causal"), "LlamaForCausalLM")


@pytest.fixture(scope="session")
def reviews():
    return [{"text": text, "label": ("BAD", "FINE", "GOOD")[i % 3]} for i, text in enumerate(readers.sentences(40))]


@pytest.fixture
def no_weights_load(monkeypatch):
    monkeypatch.setattr(PyTorchEngine, "prepare", lambda self: pytest.fail("the weights were about to load"))

import pytest
from support import readers


@pytest.fixture(scope="session")
def classifier(tmp_path_factory):
    folder = tmp_path_factory.mktemp("classifier")
    return readers.save(folder, "BertForSequenceClassification", ["BAD", "GOOD"], initializer_range=0.1)


@pytest.fixture(scope="session")
def texts(tmp_path_factory):
    rows = [{"text": text, "label": i % 2} for i, text in enumerate(readers.sentences(24, longest=30))]
    return readers.write(tmp_path_factory.mktemp("data") / "texts.csv", rows)


@pytest.fixture
def ort(live, classifier):
    """A started scenario on the tiny classifier, unless the overrides name another model."""
    return lambda *overrides: live("backend=onnxruntime", f"backend.model={classifier}", *overrides)


@pytest.fixture
def static(ort, texts):
    data = (f"quantization.dataset.path={texts}", "quantization.dataset.calibration_split=train")
    few = "quantization.calibration.num_calibration_samples=12"
    return lambda *overrides: ort("quantization=onnx_static", *data, few, *overrides)

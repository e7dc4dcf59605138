import pytest
from support.started import SHORT

from steadybench.core.errors import Unsupported
from steadybench.hf.models.pretrained import Pretrained


@pytest.fixture
def start(live):
    return lambda folder, *overrides: live(f"backend.model={folder}", *SHORT, *overrides)


@pytest.fixture
def refusal(start, monkeypatch):
    """The message with which a point is refused. It fails the test if a model is loaded first."""

    def refuse(folder, *overrides):
        with monkeypatch.context() as patch, pytest.raises(Unsupported) as caught:
            patch.setattr(Pretrained, "instantiate", lambda *args, **kwargs: pytest.fail("the model was loaded"))
            start(folder, *overrides)
        return str(caught.value)

    return refuse


@pytest.fixture(scope="session")
def t5(tmp_path_factory):
    import transformers

    folder = tmp_path_factory.mktemp("models") / "t5"
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 4, "vocab_size": 128}
    config = transformers.T5Config(**sizes, decoder_start_token_id=0)
    transformers.T5ForConditionalGeneration(config).save_pretrained(folder)
    return folder

"""Models from a hub. The hub is a mock on the loopback interface."""

from contextlib import ExitStack

import pytest
from huggingface_hub import constants
from support import models, zoo
from support.commands import QUICK
from support.mock_hub import MockHub

from steadybench.compose.composer import Composer
from steadybench.core.errors import PointFailure
from steadybench.measure.session import Session
from steadybench.scenarios.inference import Inference

TOKEN = "hf_" + "madeupforthistest" * 2
FORWARD = "scenario.method=forward"


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("hub")
    main = zoo.save_tokenizer(models.save_llama(root / "main", vocab_size=4096))
    return {"main": main, "slim": models.save_llama(root / "slim", num_hidden_layers=1)}


@pytest.fixture
def hub(folders, tmp_path, monkeypatch):
    with MockHub() as server:
        server.repositories = {"acme/open": folders, "acme/gated": folders}
        server.gates = {"acme/gated": TOKEN}
        # The client reads its settings at import: a worker gets them from the environment, this process from here.
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
        monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setenv("HF_HUB_OFFLINE", "0")
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.delenv("HF_TOKEN", raising=False)
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, server.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", server.url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "no-token"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["backend.model=acme/absent"], "acme/absent was not found.*Check the name"),
        (["backend.model=acme/gated"], "acme/gated is gated.*hf auth login"),
        (["backend.model=acme/open", "model.revision=v9"], "has no revision v9. Check model.revision"),
        (["backend.model=acme/open", "backend.processor=acme/absent"], "processor acme/absent was not found"),
        (["backend.model=./no/such/folder"], "not a folder, and not a hub name"),
    ],
)
def test_what_the_hub_does_not_give_is_explained(live, hub, options, message):
    with pytest.raises(PointFailure, match=message):
        live(*options)


@pytest.mark.parametrize("key", ["model.revision", "backend.model_kwargs.revision"])
def test_a_revision_chooses_the_files(live, hub, folders, key):
    scenario = live("backend.model=acme/open", f"{key}=slim", FORWARD)
    assert len(scenario.engine.base.model.layers) == 1
    assert scenario.engine.source.fingerprint() == hub.commit(folders["slim"])


def test_downloads_show_progress_and_end_before_the_load_clock(hub, folders):
    events = []
    experiment = Composer().experiment(["backend.model=acme/open", "backend.device=cpu", FORWARD, *QUICK])
    session = Session(experiment, lambda event: events.append((event, len(hub.requests))), owns_process=False)
    with ExitStack() as stack:
        stack.enter_context(session.cleanup)
        Inference(session).start()
    phases = [event.phase for event, _ in events]
    loading = phases.index("loading")
    assert "downloading" in phases[:loading] and "downloading" not in phases[loading:]
    download = events[phases.index("downloading")][0]
    assert 0 < download.done <= download.total == (folders["main"] / "model.safetensors").stat().st_size
    assert events[loading][1] == len(hub.requests)


def test_a_cached_model_costs_one_request_and_runs_offline(live, hub, monkeypatch):
    live("backend.model=acme/open", FORWARD)
    hub.requests.clear()
    live("backend.model=acme/open", FORWARD)
    assert len(hub.requests) == 1, hub.requests
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert live("backend.model=acme/open", FORWARD).finish()["resolved"]["processor"] == "acme/open"
    with pytest.raises(PointFailure, match="not in the cache"):
        live("backend.model=acme/gated")
    assert len(hub.requests) == 1


def test_a_token_goes_with_every_request(live, hub):
    scenario = live("backend.model=acme/gated", f"backend.model_kwargs.token={TOKEN}", FORWARD)
    assert scenario.finish()["resolved"]["processor"] == "acme/gated"
    assert {header for _, path, header in hub.requests if "acme/gated" in path} == {f"Bearer {TOKEN}"}


@pytest.mark.slow
def test_the_command_sends_a_token_to_hf_endpoint_and_keeps_it_nowhere(command, hub):
    outcome = command("backend.model=acme/gated", f"backend.model_kwargs.token={TOKEN}", FORWARD, *QUICK)
    assert outcome.ok["status"] == "ok"
    assert f"Bearer {TOKEN}" in {header for _, path, header in hub.requests if path.endswith("model.safetensors")}
    written = [path.read_text() for path in outcome.folder.rglob("*") if path.is_file()]
    assert TOKEN not in "".join([outcome.out, outcome.err, *written])


def test_no_weights_asks_for_no_weight_file(live, hub):
    scenario = live("backend.model=acme/open", "backend.no_weights=true", FORWARD)
    assert scenario.call().logits.shape[-1] == 4096
    asked = {path.rpartition("/")[2] for _, path, _ in hub.requests}
    assert "config.json" in asked and not [name for name in asked if "safetensors" in name or ".bin" in name]

"""Models from a hub. The hub is a mock on the loopback interface."""

import json
import shutil
import socket
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
import transformers
from huggingface_hub import constants, hf_hub_download
from support import models, zoo
from support.commands import QUICK
from support.started import effective, said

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
def hub(folders, empty_hub):
    empty_hub.repositories = {"acme/open": folders, "acme/gated": folders}
    empty_hub.gates = {"acme/gated": TOKEN}
    return empty_hub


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


@pytest.fixture
def impatient(monkeypatch):
    """The client retries at once, and a hub that hangs is given up on sooner."""
    monkeypatch.setattr("huggingface_hub.utils._http.time", SimpleNamespace(sleep=lambda seconds: None))
    monkeypatch.setattr("steadybench.hf.models.hub._PATIENCE", 0.5)


@pytest.fixture
def uncached(hub, folders, tmp_path):
    """A repository whose generation_config.json changes the work."""
    folder = shutil.copytree(folders["slim"], tmp_path / "uncached")
    (folder / "generation_config.json").write_text(json.dumps({"use_cache": False}))
    hub.repositories["acme/uncached"] = {"main": folder}
    return "backend.model=acme/uncached", "scenario.new_tokens=2"


@pytest.mark.parametrize(
    ("model", "status", "cause"),
    [("acme/open", 429, "answered 429"), ("acme/uncached", 503, "answered 503"), ("acme/open", None, "did not answer")],
)
@pytest.mark.slow
def test_a_hub_in_trouble_is_asked_once_and_the_cache_serves(live, hub, uncached, impatient, model, status, cause):
    options = (*uncached[1:], f"backend.model={model}")
    usual = live(*options).finish()
    hub.requests.clear()
    hub.faults = {"": status}
    scenario = live(*options)
    record = scenario.finish()
    assert len(hub.requests) == 1, hub.requests
    assert (record["effective"], record["resolved"]) == (usual["effective"], usual["resolved"])
    assert cause in said(scenario, "hub_unreachable") and not said(scenario, "not_cached")


def test_a_hub_that_refuses_connections_is_no_different(live, hub, monkeypatch):
    live("backend.model=acme/open", FORWARD)
    monkeypatch.setattr("huggingface_hub.utils._http.time", SimpleNamespace(sleep=lambda _: pytest.fail("a retry")))
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(hub.url, f"http://127.0.0.1:{closed.getsockname()[1]}")
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        assert "out of reach" in said(live("backend.model=acme/open", FORWARD), "hub_unreachable")


def test_a_429_never_means_that_a_file_is_absent(live, hub, uncached, impatient):
    hub.faults = {"generation_config.json": 429}
    with pytest.raises(PointFailure, match=r"generation_config\.json of acme/uncached is not in the cache.*429"):
        live(*uncached)
    hub.faults = {"": 429}  # now with config.json in the cache
    with pytest.raises(PointFailure, match=r"generation_config\.json .*429"):
        live(*uncached)
    hub.faults = {}
    assert live(*uncached).engine.base.generation_config.use_cache is False


def test_a_mirrors_bare_404_means_that_a_file_is_absent(live, hub, uncached):
    hub.faults = {"generation_config.json": 404}
    assert live(*uncached).engine.base.generation_config.use_cache


def test_offline_mode_says_what_it_went_without(live, hub, uncached, monkeypatch):
    for name in ("config.json", "model.safetensors"):
        hf_hub_download("acme/uncached", name)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert "generation_config.json of acme/uncached is not in the cache" in said(live(*uncached), "not_cached")


def test_a_model_that_transformers_cached_starts_without_the_hub(live, hub, bert, impatient):
    """It never asked for a tokenizer or a generation config, so the cache does not say whether they exist."""
    hub.repositories["acme/bert"] = {"main": bert}
    transformers.AutoModelForSequenceClassification.from_pretrained("acme/bert")
    hub.requests.clear()
    hub.faults = {"": 429}
    scenario = live("backend.model=acme/bert")
    assert len(hub.requests) == 1 and effective(scenario)["task"] == "text-classification"
    assert said(scenario, "not_cached").startswith("tokenizer_config.json") and "generation" not in said(
        scenario, "not_cached"
    )


def test_a_new_commit_takes_the_place_of_the_cached_one(live, hub, folders):
    live("backend.model=acme/open", FORWARD)
    hub.repositories["acme/open"] = {"main": folders["slim"]}
    for faults in ({}, {"": 429}):
        hub.faults = faults
        assert live("backend.model=acme/open", FORWARD).engine.source.fingerprint() == hub.commit(folders["slim"])

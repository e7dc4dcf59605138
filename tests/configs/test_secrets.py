import pytest
from support.commands import QUICK

from steadybench.compose.composer import Composer
from steadybench.core import redact

TOKEN = "hf_NotARealToken0123456789"


def assert_hidden(run, secret):
    assert secret not in run.out + run.err
    for path in run.folder.rglob("*"):
        assert secret not in str(path)
        assert not path.is_file() or secret.encode() not in path.read_bytes(), path


@pytest.fixture(autouse=True)
def forget(monkeypatch):
    monkeypatch.setattr(redact, "_seen", set())


def test_a_token_reaches_no_file_of_a_sweep(bench, known):
    run = bench("-m", *known, *QUICK, f"+backend.model_kwargs.token={TOKEN}", "backend.seed=1,2")
    assert run.ok["config"]["backend"]["model_kwargs"]["token"] == redact.MASK
    assert_hidden(run, TOKEN)


def test_a_secret_that_a_library_prints_is_removed(bench, known, tmp_path, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", TOKEN)
    (tmp_path / "mine.yaml").write_text("backend:\n  model_kwargs:\n    token: ${oc.env:MY_TOKEN}\n")
    run = bench(f"--config-name={tmp_path / 'mine.yaml'}", *known, "model.overrides.fault=leak_secret")
    assert "denied for <redacted>" in run.result["error"]["message"]
    assert "my token is <redacted>" in next(run.folder.rglob("worker.log")).read_text()
    assert_hidden(run, TOKEN)


@pytest.mark.parametrize(
    "arguments",
    [
        [f"backend.model_kwargs={{token:{TOKEN}"],
        [f"backend.model_kwargs.token={TOKEN},other"],
        [f"backend.seed={{token:{TOKEN}}}"],
        [f"backend.model_kwargs.token={TOKEN}", "--cfg", "all"],
        [f"backend.model_kwargs.token={TOKEN}", "--cfg", "job", "-p", "backend.model_kwargs.token"],
        [f"launcher.env.HF_TOKEN={TOKEN}", "--cfg", "job"],
        [f"launcher.env.HTTPS_PROXY=http://me:{TOKEN}@127.0.0.1:1", "--cfg", "job"],
    ],
)
def test_no_message_repeats_a_token(bench, arguments):
    run = bench("backend.model=some/model", *arguments)
    assert redact.MASK in run.out + run.err
    assert_hidden(run, TOKEN)


def test_the_worker_gets_the_token_and_the_point_does_not_depend_on_it():
    with_token = Composer().experiment(["backend.model=a/b", f"backend.model_kwargs.token={TOKEN}"])
    assert with_token.asked["backend"]["model_kwargs"]["token"] == TOKEN
    assert with_token.point() == Composer().experiment(["backend.model=a/b"]).point()


def test_other_tokens_are_not_secrets():
    data = {"pad_token": "<|endoftext|>", "eos_token_id": 2, "max_new_tokens": 5, "token": True, "experts_per_token": 2}
    assert redact.redacted(data) == data
    override = f"backend.model_kwargs={{token:{TOKEN},trust_remote_code:true}}"
    redact.remember_in_text(override)
    assert redact.scrub_override(override) == override.replace(TOKEN, redact.MASK)
    assert redact.scrub_override("backend.model_kwargs.token=abc") == "backend.model_kwargs.token=<redacted>"
    assert redact.scrub_override("scenario.new_tokens=8") == "scenario.new_tokens=8"

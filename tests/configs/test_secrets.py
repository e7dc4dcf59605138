import json
import os
import subprocess
import sys

import pytest
from support.commands import QUICK

from steadybench.compose.composer import Composer
from steadybench.config.experiment import Experiment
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


@pytest.mark.slow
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


NAMES = """PGPASSWORD authToken OPENAI_KEY HF_TOKEN_READ MYSQL_PWD DB_PASS GITHUB_PAT x-api-key clientSecret SECRET_ID
AWS_SECRET_ACCESS_KEY NPM_AUTHTOKEN"""


def with_variables(**variables):
    return Experiment.from_dict({"backend": {"model": "a/b"}, "launcher": {"env": variables}})


@pytest.mark.parametrize("name", NAMES.split())
@pytest.mark.parametrize("value", ["sesame", "Zq81-x93Kd0aa", "abc"])
def test_a_secret_is_known_by_any_usual_name(name, value):
    experiment = with_variables(**{name: value})
    assert experiment.stored()["launcher"]["env"] == {name: redact.MASK}
    assert experiment.point() == with_variables().point()
    assert redact.scrub_override(f"launcher.env.{name}={value}") == f"launcher.env.{name}={redact.MASK}"


@pytest.mark.parametrize(
    ("text", "secret"),
    [
        ("https://{}@host/", "sesame"),
        ("git+https://{}:@example.com/a.git", "0a1b2c3d4e"),
        ("postgres://me:{}@host/db", "se/same"),
        ("postgres://me:{}@host/db", "se@sa/me"),
        ("http://me:{}@proxy.example.com:3128", "12/se@same"),
        ("git+https://me:{}@example.com/org/repo@main", "sesame"),
        ("https://example.com/v1?api_key={}&page=2", "sesame"),
        ("host=db password={} port=1", "sesame"),
        ("Bearer {}", "0a1b2c3d4e5f6a7b"),
        ("{}", "hf_" + "aB3" * 11),
    ],
)
def test_a_secret_is_known_by_its_shape(text, secret):
    experiment, masked = with_variables(A=text.format(secret)), text.format(redact.MASK)
    assert experiment.stored()["launcher"]["env"]["A"] == experiment.settings()["launcher.env.A"] == masked
    assert redact.scrub(f"denied for {secret}.") == f"denied for {redact.MASK}."
    assert redact.scrub_override(f"launcher.env.A='{text.format(secret)}'") == f"launcher.env.A='{masked}'"


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("time_to_first_token", ("0.5", "200ms", "fast", "123456")),
        ("TIME_TO_FIRST_TOKEN", ("0.5", "slow")),
        ("decoder_start_token", ("<s>", "[CLS]")),
        ("HF_HUB_DISABLE_IMPLICIT_TOKEN", ("true", "false", "1")),
        ("HF_TOKEN_PATH", ("/a/token", "/b/token")),
        ("TOKENIZERS_PARALLELISM", ("on", "off")),
        ("CACHE_KEY", ("3f9a8b7c6d5e", "4f9a8b7c6d5e")),
        ("prompt_key", ("question", "text")),
        ("SOURCE", ("git+https://example.com/repo@v1", "ssh://git@host/a", "http://localhost:80/a@b", "hf://gpt2@v1")),
    ],
)
def test_a_harmless_setting_is_kept_and_its_values_are_different_points(name, values):
    experiments = [with_variables(**{name: value}) for value in values]
    assert [experiment.stored()["launcher"]["env"][name] for experiment in experiments] == list(values)
    assert len({experiment.point() for experiment in experiments}) == len(values)


@pytest.mark.slow
def test_a_secret_that_is_one_of_our_words_damages_no_result(bench, known):
    keys = [*known, *QUICK, "scenario.method=generate", "backend.torch_dtype=float32"]
    name = Composer().experiment(keys).point()
    secrets = [f"launcher.env.S{number}_TOKEN={word}" for number, word in enumerate(("generate", "pytorch", "float32"))]
    result = bench(*keys, *secrets).ok
    assert result["point"] == name and "scenario.method=generate" in result["command"]
    assert set(result["config"]["launcher"].pop("env").values()) == {redact.MASK}
    assert redact.MASK not in json.dumps(result | {"command": [], "warnings": []})
    assert (
        redact.scrub("generate.ttft: the password generate failed") == "generate.ttft: the password <redacted> failed"
    )


@pytest.mark.parametrize(
    "text",
    [
        "launcher: {env: {HF_TOKNE: sesame77, B: [1]}}",
        "launcher: {env: {HF_TOKEN: [sesame77]}}",
        "launcher: {env: [HF_TOKNE=sesame77]}",
        "launcher:\n  env:\n    HF_TOKNE sesame77",
        "launcher:\n  env:HF_TOKNE:sesame77",
        "backend: {model_kwargs: sesame77}",
        "backend: {seed: {tokn: sesame77}}",
    ],
)
def test_an_error_repeats_no_mistyped_secret(bench, tmp_path, text):
    (tmp_path / "mine.yaml").write_text(text)
    run = bench(f"--config-name={tmp_path / 'mine.yaml'}", "backend.model=a/b")
    assert run.code == 2 and "mine.yaml" in run.err
    assert_hidden(run, "sesame77")


@pytest.mark.parametrize("words", [["launcher.env.HF_TOKNE=ses'ame77abcdefgh1234"], ["a.token=", "ame77abcdefgh1234"]])
def test_an_override_that_cannot_be_read_repeats_no_secret(bench, words):
    run = bench("backend.model=a/b", *words)
    assert run.code == 2
    assert_hidden(run, "ame77")


def test_a_token_among_the_shells_variables_is_removed_from_logs():
    script = "from steadybench.core import redact; print(redact.scrub('with Zq81x93Kd0aaBB77 for pytorch'))"
    variables = os.environ | {"OPENAI_API_KEY": "Zq81x93Kd0aaBB77", "OTHER_TOKEN": "pytorch"}
    done = subprocess.run([sys.executable, "-c", script], env=variables, capture_output=True, text=True, check=True)
    assert done.stdout == "with <redacted> for pytorch\n"

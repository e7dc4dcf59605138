"""Configs as people save them, and configs that are too large to be meant."""

import shutil
from pathlib import Path

import pytest

from steadybench.compose.composer import Composer
from steadybench.compose.grid import Grid
from steadybench.compose.overrides import overridden
from steadybench.compose.yaml_file import read_yaml
from steadybench.config.values import MOST_LAYERS
from steadybench.core.errors import ConfigError

OWN = """\
backend:
  model: some/model
  torch_dtype: float16
  eval_mode: true
  seed: 10
  model_kwargs:
    trust_remote_code: false
model:
  overrides:
    rms_norm_eps: 0.00001
scenario:
  generate_kwargs:
    do_sample: true
    top_k: 10
"""
PEER = """\
defaults:
  - benchmark
  - backend: pytorch
  - scenario: inference
  - launcher: process
  - _self_
backend:
  model: some/model
  no_weights: true
  quantization_scheme: bnb
  quantization_config:
    load_in_4bit: true
    load_in_8bit: false
    bnb_4bit_compute_dtype: float16
scenario:
  warmup_runs: 10
  duration: 0.00001
hydra:
  job:
    chdir: true
"""
WAYS = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "no-break spaces": lambda text: text.replace(" ", "\xa0"),
    "tabs": lambda text: text.replace(": ", ":\t").replace("\n", "\t\n"),
    "markers": lambda text: f"# @author A. Person\n---\n{text}---\n",
    "True": lambda text: text.replace("true", "True").replace("false", "FALSE"),
    "yes": lambda text: text.replace("true", "yes").replace("false", "no"),
    "quoted booleans": lambda text: text.replace("true", '"true"').replace("false", "'False'"),
    "1e-5": lambda text: text.replace("0.00001", "1e-5"),
    "quoted numbers": lambda text: text.replace("0.00001", '"1e-5"').replace("10", "'10'"),
    "leading zero": lambda text: text.replace("10", "010"),
    "FP16": lambda text: text.replace("float16", "FP16"),
    "torch.float16": lambda text: text.replace("float16", "torch.float16"),
    "None": lambda text: text.replace("some/model\n", "some/model\n  attn_implementation: None\n"),
    "empty headings": lambda text: f"{text}launcher:\n",
}


def save(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return str(path)


def point(*arguments):
    experiment = Grid(Composer(*arguments), [])[0].experiment
    assert experiment.refusal is None
    return experiment.point(), experiment.chdir


@pytest.fixture(scope="module", params=[OWN, PEER], ids=["own", "peer"])
def clean(request, tmp_path_factory):
    return request.param, point(save(tmp_path_factory.mktemp("clean") / "run.yaml", request.param))


@pytest.mark.parametrize("way", WAYS)
def test_however_it_is_saved_it_is_the_same_point(tmp_path, clean, way):
    text, expected = clean
    assert WAYS[way](text) != text
    assert point(save(tmp_path / "run.yaml", WAYS[way](text))) == expected


def test_however_it_is_named_it_is_the_same_point(tmp_path, clean, monkeypatch):
    text, expected = clean
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    save(tmp_path / "mes réglages" / "run (2).v1.yml", text)
    save(tmp_path / "benchmark.v2.YAML", text)
    assert point("~/mes réglages/run (2).v1.yml") == point("mes réglages/run (2).v1") == expected
    assert point("run (2).v1", ["~/mes réglages"]) == point("benchmark.v2.YAML") == expected


def test_a_config_may_be_named_benchmark(tmp_path):
    assert point(save(tmp_path / "a/benchmark.yaml", OWN)) == point(save(tmp_path / "b/run.yaml", OWN))


def test_however_a_models_folder_is_reached_it_is_the_same_point(tmp_path, llama, monkeypatch):
    shutil.copytree(llama, tmp_path / "mes modèles/llama")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    spellings = [
        f"{start}mes modèles/llama" for start in (f"{tmp_path}/", "~/", "", "./", "../")
    ]  # last: from the file
    points = {point(save(tmp_path / "mine/run.yaml", f"backend:\n  model: {path}\n")) for path in spellings}
    assert len(points) == 1


def test_a_folder_beside_the_config_does_not_shadow_a_hub_name(tmp_path):
    (tmp_path / "gpt2").mkdir()
    assert read_yaml(save(tmp_path / "run.yaml", "model: gpt2\n")) == {"model": "gpt2"}


def test_text_that_looks_like_a_number_stays_as_written(tmp_path):
    text = "name: no\nx_kwargs: {revision: 1234e56, subfolder: '7', stop: !!str 5}\nenv: {A: 1.10}\n"
    arguments = {"revision": "1234e56", "subfolder": "7", "stop": "5"}
    assert read_yaml(save(tmp_path / "run.yaml", text)) == {"name": "no", "x_kwargs": arguments, "env": {"A": "1.10"}}
    assert overridden({}, ["model.revision=0123e45", "a=1.10"]) == {"model": {"revision": "0123e45"}, "a": 1.1}


def test_plain_data_takes_no_sweep():
    with pytest.raises(ConfigError, match="several values"):
        overridden({}, ["a=1,2"])


def test_aliases_and_merges_within_the_limits_work(tmp_path):
    text = (
        "backend:\n  model_kwargs: &shared {revision: v2}\n  processor_kwargs:\n    <<: *shared\n    use_fast: 'no'\n"
    )
    backend = Composer(save(tmp_path / "run.yaml", text)).experiment([]).backend
    assert backend.processor_kwargs == {"revision": "v2", "use_fast": False}


def growing(first, step, count=30):
    return "".join(
        f"a{n}: {step.replace('N', str(n)).replace('P', str(n - 1)) if n else first}\n" for n in range(count)
    )


PAST_A_LIMIT = {
    "size": ("#" * 2**21, "larger than 1 MiB"),
    "nesting": ("a: " + "[" * 100_000, "line 1: .*32 levels"),
    "digits": ("a: 0x" + "f" * 5000, "line 1: .*100 digits"),
    "own alias": ("a: &a [*a]", "line 1: .*32 levels"),
    "nested aliases": (growing("&a0 [x]", "&aN [[[*aP]]]"), r"line \d+: .*32 levels"),
    "aliases": (growing("&a0 [x, x]", f"&aN [{'*aP, ' * 9}]"), "line 5: .*10,000 keys and values"),
    "merges": (growing("&a0 {x: 1}", f"&aN {{<<: [{'*aP, ' * 9}]}}"), "line 5: .*10,000 keys and values"),
    "long aliases": (f"a: &a {'x' * 20_000}\nb: [{'*a, ' * 60}]", "line 2: .*1 MiB, with aliases expanded"),
    "references": (growing("x", "${aP}" * 4), r"line \d+: .*500 references"),
    "references to lists": (growing("[x]", "['${aP}', '${aP}']"), r"line \d+: .*500 references"),
    "references to long text": (growing("x" * 50_000, "${aP}" * 9, 3), "1 MiB of text"),
    "circular reference": ("a: ${b}\nb: ${a}\n", "line 1: a: Recursive"),
}


@pytest.mark.parametrize("kind", PAST_A_LIMIT)
def test_a_config_past_a_limit_is_refused(tmp_path, kind):
    text, words = PAST_A_LIMIT[kind]
    with pytest.raises(ConfigError, match=f"run.yaml.*{words}"):
        point(save(tmp_path / "run.yaml", text))


def test_defaults_that_circle_or_multiply_are_refused(tmp_path):
    for name, following in ("ab", "bc", "ca"):
        save(tmp_path / f"{name}.yaml", f"defaults: [{following}]\n")
    with pytest.raises(ConfigError, match=r"yaml, line 1: .*b → c → a → b"):
        point(str(tmp_path / "a.yaml"))
    for level in range(20):
        for side in "xy":
            save(tmp_path / f"{side}{level}.yaml", f"defaults: [x{level + 1}, y{level + 1}]" if level < 19 else "")
    with pytest.raises(ConfigError, match="limit of 200 configs"):
        point(str(tmp_path / "x0.yaml"))


def test_the_limits_are_stated_in_the_docs():
    from steadybench.compose import internals as limits

    page = (Path(__file__).parents[2] / "docs/configs.md").read_text()
    counts = (limits.MOST_LEVELS, limits.MOST_VALUES, limits.MOST_REFERENCES, limits.MOST_CONFIGS)
    counts += (limits.MOST_DIGITS, MOST_LAYERS)
    assert all(f"| {count:,}" in page for count in (limits.MOST_BYTES >> 20, *counts))


@pytest.mark.parametrize("text", ["off", "None", "True", "true", "no", "1.10", "007", "1e3", "1_000"])
def test_a_variable_is_the_text_as_typed(tmp_path, text):
    def variables(written, *lines):
        composer = Composer(save(tmp_path / "run.yaml", written))
        return Grid(composer, ["backend.model=a/b", *lines], multirun=True)[0].experiment.launcher.env

    in_file = f"launcher: {{env: {{A: {text}, ON: x, GONE: null}}}}\nhydra: {{job: {{env_set: {{B: {text}}}}}}}\n"
    assert variables(in_file) == {"A": text, "B": text, "ON": "x", "GONE": None}
    lines = [f"launcher.env.A={text}", f"launcher.env.B={text},x", f"launcher={{env:{{C:{text},D:null}}}}"]
    swept = f"hydra: {{sweeper: {{params: {{launcher.env.E: {text}}}}}}}\n"
    assert variables(swept, *lines) == {**dict.fromkeys("ABCE", text), "D": None}


def test_a_factory_is_found_beside_its_config_and_gets_quoted_text_as_text(tmp_path):
    file = save(tmp_path / "own.py", "")
    text = "defaults: [model: custom]\nmodel: {factory: 'own.py:make', kwargs: {mode: 'off', n: '8', dtype: fp16}}\n"
    model = Composer(save(tmp_path / "run.yaml", text)).experiment([]).model
    assert (model.factory, model.kwargs) == (f"{file}:make", {"mode": "off", "n": "8", "dtype": "fp16"})


def test_a_markdown_fence_is_named(tmp_path):
    with pytest.raises(ConfigError, match=r"line 1: .*Markdown"):
        read_yaml(save(tmp_path / "run.yaml", "```yaml\nname: a\n```\n"))

import inspect
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support import records
from support.commands import QUICK
from support.sweeps import save_point

import steadybench
from steadybench.analysis import metrics
from steadybench.core.result import SCHEMA_VERSION

SAMPLES = Path(__file__).parent / "samples"


@pytest.mark.slow
def test_a_script_needs_no_main_guard(llama, tmp_path):
    (tmp_path / "script.py").write_text(f"""
import sys
import steadybench
print("started")
result = steadybench.run(overrides=["backend.model={llama}", "print_report=false", *{QUICK}])
print(result.ok, result.metrics["generate.ttft"]["count"], result.path.exists(), "torch" in sys.modules)
""")
    done = subprocess.run([sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout == "started\nTrue 2 True False\n", done.stderr


def test_run_sweep_and_load(bench, bert, tmp_path):
    import torch

    settings = {"backend.model": bert, "backend.torch_dtype": torch.bfloat16, "output_dir": tmp_path / "a b"}
    settings |= {"launcher": "inline", "scenario": {"iterations": 3, "duration": 0, "warmup_runs": 0}}
    result = steadybench.run(overrides=settings)
    assert (result.effective["dtype"], result.metrics["forward.latency"]["count"]) == ("bfloat16", 3)
    assert steadybench.load(tmp_path / "a b") == [result]
    lines = [f"backend.model={bert}", "launcher=inline", *QUICK, "backend.seed=1,2", f"output_dir={tmp_path}"]
    assert [point.config["backend"]["seed"] for point in steadybench.sweep(overrides=lines)] == [1, 2]


def test_records_are_flat_and_ready_for_pandas(tmp_path):
    pandas = pytest.importorskip("pandas")
    save_point(tmp_path, 0.01, batch=1)
    save_point(tmp_path, 0.02, batch=4)
    records.save(tmp_path, [], ("crashed", "It broke."), backend={"seed": 1})
    frame = pandas.DataFrame(steadybench.records(tmp_path))
    rates = frame[frame.status == "ok"].set_index("scenario.input_shapes.batch_size")["forward.throughput"]
    assert rates.to_dict() == {1: 100, 4: 200} and frame["forward.latency"].dtype == float
    assert frame.error.dropna().tolist() == ["It broke."]


def test_a_refusal_raises_and_a_failure_is_a_result(tmp_path):
    with pytest.raises(steadybench.ConfigError, match="Did you mean torch_dtype"):
        steadybench.run("llama_bnb", {"backend.torch_dtyp": "fp16"})
    result = steadybench.run(overrides={"backend.model": tmp_path, "launcher": "inline", "output_dir": tmp_path})
    assert not result.ok and "config.json" in result.error["message"]


@pytest.mark.parametrize("version", range(1, SCHEMA_VERSION + 1))
def test_every_format_version_opens_whole(bench, version):
    path = SAMPLES / f"result.v{version}.json"
    (result,) = steadybench.load(path)
    assert result.to_dict() == json.loads(path.read_text())
    for name, metric in metrics.of_point(result.trials).items():
        assert metric["value"] == pytest.approx(result.value(name))
    assert "Time to first token" in bench("show", path).out


def test_the_api_of_the_first_release_stands():
    measuring = "(config=None, overrides=(), *, config_dir=None)"
    for name, words in {"run": measuring, "sweep": measuring, "load": "(*places)", "records": "(*places)"}.items():
        parameters = inspect.signature(getattr(steadybench, name)).parameters.values()
        assert str(inspect.Signature([each.replace(annotation=each.empty) for each in parameters])) == words
    assert all(
        issubclass(kind, steadybench.SteadybenchError) for kind in (steadybench.ConfigError, steadybench.StoreError)
    )
    (result,) = steadybench.load(SAMPLES / "result.v1.json")
    fields = "schema_version status error point created_at command settings config effective environment warnings"
    assert all(hasattr(result, name) for name in f"{fields} metrics trials path ok value to_dict from_dict".split())
    assert isinstance(result, steadybench.Result) and steadybench.__version__


def test_the_manual_names_the_whole_api_and_nothing_else():
    table = (Path(__file__).parents[1] / "docs/results.md").read_text().partition("### The public API")[2]
    named = [name for row in re.findall(r"(?m)^\| (`.*?) \|", table) for name in re.findall(r"`(\w+)", row)]
    assert sorted(named) == steadybench.__all__ and all(getattr(steadybench, name) for name in named)


def test_importing_the_package_loads_only_the_standard_library():
    script = "import sys; old = set(sys.modules); from steadybench import BackendConfig, Engine, option, Unsupported; "
    script += "print(*{name.partition('.')[0] for name in sys.modules.keys() - old} - sys.stdlib_module_names)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["steadybench"]

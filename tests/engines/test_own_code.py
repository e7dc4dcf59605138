"""model=custom: the user's own module or callable."""

import json
import subprocess
from pathlib import Path
from statistics import median

import pytest
import torch
from support.commands import QUICK, warning

FACTORIES = Path(__file__).parents[1] / "support" / "factories.py"
PYTHON = ("model=custom", "backend=python", *QUICK)
MLP = ("model=custom", f"model.factory={FACTORIES}:mlp")
INT8 = ("backend.quantization_config.quant_method=torchao", "backend.quantization_config.quant_type=int8_weight_only")


def value(result, metric):
    return result["metrics"][metric]["value"]


@pytest.mark.parametrize(
    "backend, factory, libraries", [("python", "function", []), ("pytorch", "module", ["numpy", "torch"])]
)
def test_known_latency_is_measured_with_only_the_libraries_needed(bench, tmp_path, backend, factory, libraries):
    """The truth is the code's own clock over the same calls, so the machine's load does not matter."""
    own = (f"model.factory={FACTORIES}:{factory}", "model.kwargs.ms=20", f"model.kwargs.journal={tmp_path}/journal")
    result = bench("model=custom", f"backend={backend}", *own, *QUICK, "scenario.iterations=9").ok
    journal = json.loads((tmp_path / "journal").read_text())
    assert value(result, "forward.latency") == pytest.approx(median(journal["seconds"][2:11]), rel=0.02)
    assert journal["libraries"] == libraries


def test_a_callable_has_its_working_memory(bench):
    result = bench(*PYTHON, f"model.factory={FACTORIES}:function", "model.kwargs.mib=32").ok
    assert value(result, "memory.working") == pytest.approx(32 * 2**20, rel=0.05)


@pytest.mark.parametrize("backend, factory", [("python", "function"), ("pytorch", "module")])
def test_it_is_swept_over_its_arguments_gated_and_reported(bench, tmp_path, backend, factory):
    own = ("model=custom", f"backend={backend}", f"model.factory={FACTORIES}:{factory}")
    run = bench("-m", *own, "model.kwargs.ms=1,30", *QUICK)
    assert run.ok and [value(result, "forward.latency") >= 0.03 for result in run.results] == [False, True]
    assert bench("report", run.folder, "-o", tmp_path / "page.html").code == 0
    assert "ms=30" in (tmp_path / "page.html").read_text()
    assert bench("gate", *own, "--candidate", "model.kwargs.ms=4", f"output_dir={tmp_path}/gate").code == 1


@pytest.mark.parametrize("form", ["tensor", "tuple", "dict"])
def test_floating_inputs_follow_the_modules_dtype(live, form):
    scenario = live(*MLP, f"model.kwargs.form={form}", "backend.torch_dtype=bfloat16")
    assert scenario.call()["scores"].dtype == torch.bfloat16
    record = scenario.finish()
    assert (record["effective"]["dtype"], record["batch_size"]) == ("bfloat16", 8)
    assert record["memory"]["memory.weights"] == [2 * (4 * 64 + 2 * (64 * 64 + 64))]


@pytest.mark.parametrize(
    "overrides, effect",
    [
        (["backend.autocast_enabled=true"], {"autocast": "bfloat16", "dtype": "float32", "output_dtype": "bfloat16"}),
        (["backend.eval_mode=false"], {"eval_mode": False}),
        (["backend.intra_op_num_threads=1"], {"threads": 1}),
        (["backend.torch_compile=true", "backend.torch_compile_config.backend=eager"], {"compiled_graphs": 1}),
        (INT8, {"quantized_modules": 2, "quantization": "torchao"}),
    ],
)
def test_an_option_takes_effect_on_a_module(live, overrides, effect):
    assert effect.items() <= live(*MLP, *overrides).finish()["effective"].items()


def test_forward_kwargs_reach_a_module(live):
    assert not live(*MLP, "scenario.forward_kwargs.scale=0").call()["scores"].any()


def test_a_module_has_its_flops_profile_and_drift(bench):
    result = bench(*MLP, *QUICK, "backend.torch_dtype=bfloat16", "scenario.drift=true", "scenario.profile=true").ok
    (rank,) = result["trials"][0]["ranks"]
    assert rank["work"]["phases"]["forward"]["flops"] == 2 * 2 * 8 * 64 * 64
    assert any("mm" in operator["name"] for operator in rank["profile"]["operators"])
    assert 1e-4 < value(result, "quality.output_error") < 2e-2


def test_drift_is_zero_for_the_plain_module_and_unknown_for_one_that_cannot_be_built_again(bench):
    assert value(bench(*MLP, *QUICK, "scenario.drift=true").ok, "quality.output_error") == 0
    metric = bench(*MLP, *QUICK, "scenario.drift=true", "model.kwargs.unseeded=true").ok["metrics"]
    assert "other weights or inputs each time" in metric["quality.output_error"]["unavailable"]


def test_large_drift_warns(bench):
    result = bench(*MLP, *QUICK, "scenario.drift=true", "backend.eval_mode=false").ok
    assert "far from the float32 model" in warning(result, "large_drift")


@pytest.mark.parametrize(
    "overrides, message",
    [
        (["backend.attn_implementation=sdpa"], "backend.attn_implementation does not apply"),
        (["backend.model=a/b"], "backend.model does not apply"),
        (["quantization=bnb_nf4"], "quant_method=torchao"),
        (["backend.quantization_config.quant_method=gptq"], "Use torchao"),
        (["scenario.input_shapes.batch_size=4"], "model.kwargs.KEY=VALUE"),
        (["scenario.method=generate"], "scenario.method does not apply"),
        (["backend=onnxruntime"], "cannot run model=custom"),
        (["backend=python", "backend.intra_op_num_threads=1"], "does not apply"),
        (["backend=python", "backend.torch_dtype=float16"], "backend=pytorch"),
        (["backend=python", "scenario.drift=true"], "scenario.drift does not apply"),
        (["backend=python"], "returned a tuple"),
        (["model.kwargs.widht=3"], "unexpected keyword argument 'widht'"),
        ([f"model.factory={FACTORIES}:function"], "add backend=python"),
        ([f"model.factory={FACTORIES}:mpl"], "Did you mean mlp?"),
        (["model.factory=absent.py:f"], "absent.py was not found"),
        (["model.factory=absent.module:f"], "there is no module absent.module"),
        (["model.factory=mine.py"], "FILE.py:NAME"),
    ],
)
def test_what_does_not_apply_is_refused(bench, overrides, message):
    chosen = {line.partition("=")[0]: line for line in (*MLP, *overrides)}
    run = bench(*chosen.values(), *QUICK)
    assert run.code == 2 and message in " ".join((run.out + run.err).split())


@pytest.mark.parametrize(
    "code, last",
    [
        ("def f():\n    return lambda: 1 / 0", "ZeroDivisionError: division by zero"),
        ("def f():\n    raise SystemExit(3)", "SystemExit: 3"),
        ("\nimport not_installed", "ModuleNotFoundError: No module named 'not_installed'"),
        ("\ndef f(:", "SyntaxError: invalid syntax"),
    ],
)
@pytest.mark.parametrize("place", ["mine.py", "mine"])
def test_an_error_shows_their_traceback_and_none_of_ours(bench, tmp_path, monkeypatch, code, last, place):
    monkeypatch.chdir(tmp_path)
    Path("mine.py").write_text(code)
    run = bench(*PYTHON, f"model.factory={place}:f")
    lines = [line.strip() for line in run.err.splitlines()]
    frames = [line for line in lines if line.startswith("File ")]
    assert run.code == 1 and last in lines
    assert frames and all(frame.startswith(f'File "{tmp_path}/mine.py", line 2') for frame in frames)


def test_a_plan_lists_its_points_and_guesses_no_size(bench):
    run = bench("plan", "-m", *MLP, "model.kwargs.width=8,16")
    assert run.code == 0 and "only running your code would tell" in run.out


def test_a_call_that_only_promises_work_is_refused(bench, tmp_path):
    (tmp_path / "lazy.py").write_text("async def work(): pass\ndef f(): return lambda: work()")
    run = bench(*PYTHON, f"model.factory={tmp_path}/lazy.py:f")
    assert run.code == 2 and "coroutine" in run.out + run.err


@pytest.mark.parametrize("place", ["code/kit/main.py", "kit.main"])
@pytest.mark.parametrize("edited", ["kit/main.py", "kit/part.py", "weights.bin", "kit/unused.py"])
@pytest.mark.slow
def test_resume_measures_again_after_an_edit(bench, tmp_path, monkeypatch, place, edited):
    (tmp_path / "code/kit").mkdir(parents=True)
    part = "import part" if place.endswith(".py") else "from . import part"
    files = {"kit/main.py": f"def f(weights):\n    {part}\n    return dict\n", "kit/part.py": "", "kit/unused.py": ""}
    for name, text in (files | {"weights.bin": ""}).items():
        (tmp_path / "code" / name).write_text(text)
    monkeypatch.chdir(tmp_path if place.endswith(".py") else tmp_path / "code")
    line = (*PYTHON, f"model.factory={place}:f", f"model.kwargs.weights={tmp_path}/code/weights.bin", "resume=true")
    first = bench(*line).ok["created_at"]
    with open(tmp_path / "code" / edited, "a") as file:
        file.write("# edited\n")
    assert (bench(*line).ok["created_at"] == first) == (edited == "kit/unused.py")


def test_the_commit_is_that_of_the_code_under_test(bench, tmp_path):
    (tmp_path / "mine.py").write_text("def f(): return dict")
    line = (*PYTHON, f"model.factory={tmp_path}/mine.py:f")
    assert bench(*line).ok["environment"]["git"] is None
    git = ["git", "-C", tmp_path, "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for words in (["init"], ["add", "mine.py"], ["commit", "-m", "Start"], ["rev-parse", "HEAD"]):
        commit = subprocess.run([*git, *words], check=True, capture_output=True, text=True).stdout.strip()
    assert bench(*line).ok["environment"]["git"] == {"commit": commit, "dirty": False}


def test_inline_points_see_an_edit_and_a_worker_that_moves_finds_the_file(bench, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("mine.py").write_text("def f(): return dict")
    assert bench(*PYTHON, "model.factory=mine.py:f", "chdir=true").ok
    assert bench(*PYTHON, "model.factory=mine.py:f", "launcher=inline").ok
    Path("mine.py").write_text("def f(): return None")
    assert (
        "returned a NoneType" in bench(*PYTHON, "model.factory=mine.py:f", "launcher=inline").result["error"]["message"]
    )


def test_the_path_that_a_side_names_comes_before_the_current_folder(bench, tmp_path, monkeypatch):
    for folder, made in ((tmp_path, "dict"), (tmp_path / "base", "None")):
        (folder / "kit").mkdir(parents=True)
        (folder / "kit/__init__.py").write_text(f"def f(): return {made}")
    monkeypatch.chdir(tmp_path)
    assert bench(*PYTHON, "model.factory=kit:f").ok
    assert "returned a NoneType" in bench(*PYTHON, "model.factory=kit:f", "launcher.env.PYTHONPATH=base").err


def test_an_empty_call_does_not_fill_the_memory_with_its_samples(bench, tmp_path):
    (tmp_path / "mine.py").write_text("def f(): return dict")
    result = bench("model=custom", "backend=python", f"model.factory={tmp_path}/mine.py:f", "scenario.duration=0.2").ok
    assert 10 <= result["metrics"]["forward.latency"]["count"] <= 1001


UNUSUAL = """
import dataclasses, torch
from torch import nn

@dataclasses.dataclass(slots=True)
class Out:
    values: torch.Tensor

class Turning(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.turn = nn.Parameter(torch.full((4,), 1j))

    def forward(self, rows):
        return Out((super().forward(rows) * self.turn).imag)

rows = torch.ones(2, 4)
def scripted(): return torch.jit.script(nn.Sequential(nn.Linear(4, 4))), rows
def exported(): return torch.export.export(nn.Linear(4, 4), (rows,)).module(), rows
def lazy(): return nn.LazyLinear(4), rows
def complex(): return Turning(), rows
"""


@pytest.mark.parametrize("kind", ["scripted", "exported", "lazy", "complex"])
@pytest.mark.slow
def test_unusual_modules_run_unharmed(bench, tmp_path, kind):
    (tmp_path / "unusual.py").write_text(UNUSUAL)
    own = ("model=custom", f"model.factory={tmp_path}/unusual.py:{kind}", "backend.torch_dtype=float32")
    result = bench(*own, *QUICK, "scenario.drift=true").ok
    assert (result["effective"]["output_dtype"], result["effective"]["quantized_modules"]) == ("float32", 0)
    assert value(result, "quality.output_error") == 0

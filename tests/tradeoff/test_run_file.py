"""The run file: what its keys become, and that each of its rules refuses before any worker starts."""

import codecs
import re
import shlex

import pytest
import yaml
from support.task_models import EXAMPLES

from steadybench.compose import run_file
from steadybench.launchers.base import Launchers
from steadybench.studies.tradeoff import Tradeoff

LEAST = {
    "model_name_or_path": "some/model",
    "task": "text-classification",
    "task_args": {"is_regression": False},
    "framework": "onnxruntime",
    "quantization_approach": "dynamic",
    "dataset": {"path": str(EXAMPLES / "reviews.csv")},
    "metrics": ["accuracy"],
}
STATIC = "quantization_approach=static dataset.calibration_split=train"


@pytest.fixture
def file(tmp_path):
    (tmp_path / "run.yaml").write_text(yaml.safe_dump(LEAST, sort_keys=False))
    return tmp_path / "run.yaml"


@pytest.fixture
def refusal(bench, monkeypatch):
    monkeypatch.setattr(Launchers, "start", lambda *arguments: pytest.fail("a worker was started"))

    def run(*words):
        outcome = bench("tradeoff", *words)
        assert (outcome.code, outcome.out, outcome.folder.exists()) == (2, "", False)
        return outcome.err

    return run


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ("~model_name_or_path", "must give model_name_or_path"),
        ("~task", "must give task"),
        ("~framework", "must give framework"),
        ("~quantization_approach", "must give quantization_approach"),
        ("~dataset", "must give dataset.path"),
        ("~metrics", "must give metrics"),
        ("metrics=[] ~task", "image-classification); metrics"),
        ("task=fill-mask", "Valid choices: text-classification, token-classification"),
        ("~task_args", "needs task_args.is_regression"),
        ("task_args.is_regression=perhaps", "true or false"),
        ("framework=openvino", "Valid choices: onnxruntime"),
        ("framework_args.opset=16", "framework_args.opset=16 is not valid"),
        ("framework_args.opset=10", "backend.opset is framework_args.opset"),
        ("framework_args.optimization_level=3", "0, 1, 2, 99"),
        ("quantization_approach=statik", "Did you mean static"),
        (STATIC, "static needs calibration"),
        ("quantization_approach=static calibration.method=minmax", "needs dataset.calibration_split"),
        (f"{STATIC} calibration.method=median", "minmax, percentile, entropy"),
        (f"{STATIC} calibration.num_calibration_samples=0", "1 or more"),
        (f"{STATIC} calibration.calibration_histogram_percentile=99", "only for the method percentile"),
        (f"{STATIC} calibration={{method:percentile,calibration_histogram_percentile:101}}", "50 to 100"),
        (f"{STATIC} calibration={{method:entropy,calibration_moving_average:true}}", "only for the method minmax"),
        ("calibration={method:entropy,calibration_moving_average_constant:0.1}", "only for the method minmax"),
        ("operators_to_quantize=[MatMull]", "Did you mean MatMul"),
        ("operators_to_quantize=[Add]", "nothing would be quantized"),
        ("node_exclusion={a:b}", "must be a list"),
        ("per_channel=2", "true or false"),
        ("aware_training=true", "Quantization-aware training is not supported"),
        ("dataset.data_keys.third=x", "Unknown key dataset.data_keys.third"),
        ("dataset.ref_keys=[a,b]", "scenario.dataset is dataset"),
        ("dataset.eval_split=a/b", "dataset.eval_split=a/b is not valid"),
        ("metrics=[acuracy]", "Did you mean accuracy"),
        ("metrics=[squad]", "does not fit text-classification"),
        ("task_args.is_regression=true", "does not fit a regression"),
        ("max_eval_samples=0", "1 or more"),
        ("time_benchmark_args.duration=-1", "time_benchmark_args.duration=-1"),
        ("time_benchmark_args.warmup_runs=-1", "0 or more"),
        ("time_benchmark_args.trials=1", "2 or more"),
        ("batch_sizes=[]", "one or more"),
        ("batch_sizes=1,2", "Write a list as [a,b]"),
        ("input_lengths=[0]", "from 1"),
        ("device=cuda", "CPU alone"),
        ("launcher.timeot=5", "Did you mean timeout"),
        ("batchsizes=[1]", "Did you mean batch_sizes"),
        ("--json .", "is a folder"),
    ],
)
def test_a_broken_rule_is_refused_in_the_files_own_terms(refusal, file, overrides, cause):
    message = refusal(file, *shlex.split(overrides))
    assert cause in message
    said, _, glossary = message.partition(" In the run file, ")
    assert "run.yaml, line" not in said
    assert all(key in glossary for key in re.findall(r"\b(?:backend|scenario|quantization)\.\w+", said))


def test_the_users_own_text_stays_as_it_was_typed(refusal, file):
    assert "metrics=['backend.seed'] is not valid" in refusal(file, "metrics=[backend.seed]")
    assert "/no/my-scenario.dataset.csv" in refusal(file, "dataset.path=/no/my-scenario.dataset.csv")


def test_a_mistake_in_the_file_is_placed(refusal, file):
    file.write_text(file.read_text().replace("- accuracy", "- acuracy"))
    assert f"{file}, line 9: metrics=" in refusal(file)
    file.write_text("framework_args:\n  opset: 20\n")
    assert f"{file}, line 2: framework_args.opset=20" in refusal(file)
    assert "absent.yaml" in refusal(file.with_name("absent.yaml"))
    assert "run file first" in refusal("threads=2", file)


def test_the_defaults(file):
    steps = Tradeoff(run_file.read(file, []))
    optimized, scenario = steps.scoring["optimized"], steps.timing[0]["baseline"].scenario
    assert (optimized.backend.opset, optimized.backend.optimization_level) == (11, 0)
    assert optimized.quantization.operators_to_quantize == ["Add", "MatMul"]
    assert optimized.quantization.node_exclusion == ["layernorm", "gelu", "residual", "gather", "softmax"]
    assert steps.run.shapes == [{"batch_size": size, "sequence_length": 128} for size in (4, 8)]
    assert (scenario.duration * scenario.trials, scenario.warmup_runs, str(steps.folder)) == (30, 10, "runs/run")


def test_each_key_reaches_its_sides(file):
    lines = f"""{STATIC} calibration={{method:percentile,num_calibration_samples:7}} per_channel=true threads=3 seed=5
        framework_args={{opset:13,optimization_level:2}} node_exclusion=gelu max_eval_samples=9 batch_sizes=2
        input_lengths=[8,16] launcher.timeout=50 dataset.data_keys.primary=body max_length=64""".split()
    steps = Tradeoff(run_file.read(file, lines))
    shared = {"backend.intra_op_num_threads": 3, "backend.seed": 5, "model.name_or_path": "some/model"}
    own = {
        "backend.opset": 13,
        "backend.optimization_level": 2,
        "quantization.name": "onnx_static",
        "quantization.per_channel": True,
        "quantization.node_exclusion": ["gelu"],
        "quantization.calibration.method": "percentile",
        "quantization.calibration.num_calibration_samples": 7,
        "quantization.dataset.data_keys.primary": "body",
    }
    for sides in (steps.scoring, *steps.timing):
        assert sides["optimized"].settings().items() >= (shared | own).items()
        assert sides["baseline"].settings().items() >= (shared | {"backend.name": "pytorch"}).items()
        assert all(side.launcher.timeout == 50 and not side.notices for side in sides.values())
    assert {(side.scenario.max_eval_samples, side.scenario.max_length) for side in steps.scoring.values()} == {(9, 64)}
    shapes = [sides["optimized"].scenario.input_shapes for sides in steps.timing]
    assert [(shape.batch_size, shape.sequence_length) for shape in shapes] == [(2, 8), (2, 16)]


def test_keys_that_do_not_apply_are_noted(file):
    run = run_file.read(file, ["task=image-classification", "input_lengths=[8,16]", "calibration.method=entropy"])
    assert [notice["message"].split()[0] for notice in run.notices] == ["calibration", "input_lengths"]
    assert run.shapes == [{"batch_size": 4}, {"batch_size": 8}]


def test_a_file_as_people_save_it_means_the_same(file, monkeypatch):
    clean = run_file.read(file, [])
    monkeypatch.setenv("MODEL", "some/model")
    text = file.read_text().replace("false", '"False"').replace("some/model", "${oc.env:MODEL}") + "calibration:\n"
    file.write_bytes(codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode())
    assert run_file.read(file, []) == clean


@pytest.mark.parametrize("path", sorted(EXAMPLES.glob("*.yaml")), ids=lambda path: path.stem)
def test_an_example_finds_its_data_from_any_folder(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run = Tradeoff(run_file.read(path, [])).run
    assert run.dataset.path.startswith(str(EXAMPLES)) and not run.notices

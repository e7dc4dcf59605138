"""The keys of optimum-benchmark's onnxruntime backend."""

import pytest
from support.started import effective, said

from steadybench.compose.composer import Composer
from steadybench.core.errors import ConfigError

# Every key of its schema, as it saves them.
SAVED = """
backend:
  _target_: optimum_benchmark.backends.onnxruntime.backend.ORTBackend
  name: onnxruntime
  model: a/b
  no_weights: true
  export: true
  provider: CPUExecutionProvider
  use_cache: null
  use_merged: null
  torch_dtype: null
  use_io_binding: true
  session_options: {intra_op_num_threads: 2, enable_mem_reuse: false}
  provider_options: {}
  auto_optimization: O2
  auto_optimization_config: {}
  auto_quantization: avx2
  auto_quantization_config: {is_static: true, per_channel: false, use_symmetric_weights: true}
  auto_calibration: percentiles
  auto_calibration_config: {percentile: 99.9}
  optimization: false
  optimization_config: {}
  quantization: false
  quantization_config: {}
  calibration: false
  calibration_config: {}
"""


def messages(experiment):
    return "\n".join(notice["message"] for notice in experiment.notices)


def test_every_key_is_read_or_noted(tmp_path):
    (tmp_path / "saved.yaml").write_text(SAVED)
    experiment = Composer(str(tmp_path / "saved.yaml")).experiment([])
    backend, group = experiment.backend, experiment.quantization
    assert experiment.refusal is None and backend.random_weights
    assert (backend.device, backend.intra_op_num_threads, backend.optimization_level) == ("cpu", 2, 99)
    assert (group.name, group.per_channel, group.calibration.method) == ("onnx_static", False, "percentile")
    assert group.calibration.calibration_histogram_percentile == 99.9
    assert all(key in messages(experiment) for key in ("use_io_binding", "enable_mem_reuse", "use_symmetric_weights"))


@pytest.mark.slow
def test_its_dynamic_quantization_runs(ort):
    found = effective(ort("backend.export=true", "backend.auto_quantization=avx2"))
    assert (found["quantization"], found["per_channel"]) == ("dynamic int8", True)


@pytest.mark.slow
def test_its_static_quantization_runs_on_random_inputs_as_there_unless_it_has_data(ort, texts):
    words = ("backend.quantization=true", "backend.quantization_config.is_static=true", "backend.calibration=true")
    few = "quantization.calibration.num_calibration_samples=3"
    scenario = ort(*words, few)
    assert effective(scenario)["quantization"] == "static int8" and said(scenario, "calibrated_on_noise")
    scenario = ort(*words, few, f"quantization.dataset.path={texts}", "quantization.dataset.calibration_split=train")
    assert effective(scenario)["calibration"]["samples"] == 3 and not said(scenario, "calibrated_on_noise")


@pytest.mark.slow
def test_random_weights_are_exported_apart_from_the_real_ones(ort):
    real = ort().call()[0]
    scenario = ort("backend.no_weights=true")
    assert effective(scenario)["random_weights"] and (scenario.call()[0] != real).all()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["backend.serving_mode=online"], "optimum-benchmark's vllm backend"),
        (["backend.export=true"], "use backend=onnxruntime"),
        (["backend.training_mode=true"], r"training_mode\. Valid keys"),
        (["backend.dtype=float16"], "Did you mean torch_dtype"),
        (["backend=onnxruntime", "backend.provider=TensorrtExecutionProvider"], "Valid choices"),
        (["backend=onnxruntime", "backend.auto_quantization=avx2", "quantization=onnx_dynamic"], "Keep one"),
    ],
)
def test_a_key_that_cannot_run_is_named_with_no_far_fetched_hint(words, message):
    with pytest.raises(ConfigError, match=message):
        Composer().experiment(["backend.model=a/b", *words])


def test_the_keys_of_a_backend_that_was_replaced_are_noted(tmp_path):
    text = "defaults: [benchmark, {backend: vllm}, _self_]\nbackend: {model: a/b, serving_mode: offline}\n"
    (tmp_path / "mine.yaml").write_text(text)
    experiment = Composer(str(tmp_path / "mine.yaml")).experiment(["backend=pytorch"])
    assert experiment.refusal is None and "backend.serving_mode does not apply" in messages(experiment)

"""The keys of backend=openvino, each by what the engine then reports."""

import subprocess
import sys

import numpy as np
import pytest
from support import models, zoo
from support.graphs import logits, said

from steadybench.core.errors import Unsupported

slow = pytest.mark.slow


def test_an_encoder_gives_pytorchs_outputs_at_any_shape_or_at_one(exact, bert):
    expected = logits(exact("pytorch", f"backend.model={bert}"))
    for reshape in (False, True):
        scenario = exact("openvino", f"backend.model={bert}", f"backend.reshape={reshape}")
        np.testing.assert_allclose(logits(scenario), expected, atol=1e-5)
        assert scenario.engine.effective()["static_shapes"] == reshape
    assert "the model has no cache" in said(scenario, "not_applicable")


def test_an_interrupt_is_no_crash_after_two_engines_have_ended_out_of_turn():
    script = """
import signal
from steadybench.engines.openvino import graph

cores = [graph.core(), graph.core()]
assert all([core.get_property("CPU", "FULL_DEVICE_NAME") for core in cores])
del cores[0], cores[0]
signal.raise_signal(signal.SIGINT)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stderr.endswith("KeyboardInterrupt\n"), done


@slow
@pytest.mark.parametrize("name", ["T5ForConditionalGeneration", "ResNetForImageClassification", "Wav2Vec2ForCTC"])
def test_other_kinds_of_model_convert(run, tmp_path, name):
    scenario = run("openvino", f"backend.model={zoo.save(tmp_path, name)}", "scenario.method=forward")
    assert scenario.engine.effective()["export_error"] < 1e-4


@slow
def test_keys_reach_the_compiled_model(run):
    keys = ("backend.kv_cache_type=f16", "backend.ov_config.ENABLE_CPU_PINNING=false", "backend.torch_dtype=float32")
    usual, changed = run("openvino").engine.effective(), run("openvino", *keys).engine.effective()
    assert (usual["kv_cache_type"], changed["kv_cache_type"], changed["dtype"]) == ("u8", "f16", "float32")
    assert changed["properties"] == {"ENABLE_CPU_PINNING": "False"}


@slow
def test_drift_sees_the_rounding_of_the_cache(run):
    ids = np.random.default_rng(0).integers(3, 256, (2, 40))
    inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids)}
    expected = run("pytorch").engine.predict(inputs)["logits"]
    exact = "backend.torch_dtype=float32"  # where OpenVINO picks bfloat16, that rounding hides the cache's
    found = [run("openvino", exact, f"backend.kv_cache_type={kind}") for kind in ("f32", "u8", "u4")]
    errors = [np.abs(each.engine.predict(inputs)["logits"] - expected).mean() for each in found]
    assert 25 * errors[0] < 5 * errors[1] < errors[2]


@slow
def test_a_precision_that_the_processor_lacks_is_not_passed_off(run):
    scenario = run("openvino", "backend.torch_dtype=float16")
    effective = scenario.engine.effective()
    assert set(effective["tensor_types"]) == {"f16"}
    assert (effective["dtype"] == "float16") != bool(said(scenario, "dtype_differs"))


@slow
def test_the_keys_of_a_quantization_take_effect(run, tmp_path):
    model = f"backend.model={models.save_llama(tmp_path, hidden_size=128, num_hidden_layers=1)}"

    def made(*keys):
        return run("openvino", model, "quantization=openvino_int4", *keys).engine.effective()

    usual, other = made(), made("quantization.symmetric=true", "quantization.group_size=32", "quantization.ratio=0.5")
    assert (usual["tensor_types"], usual["group_sizes"]) == ({"u4": 7, "u8": 2}, [128])
    assert 0 < other["tensor_types"]["i4"] < 7 and other["group_sizes"] == [32]
    assert usual["parameters"] == run("pytorch", model).engine.effective()["parameters"]
    with pytest.raises(Unsupported, match="does not divide"):
        made("quantization.group_size=48")


@slow
@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("backend.ov_device=TPU", "TPU is absent.*CPU"),
        ("backend.ov_config.no_allocator=1", "no_allocator.*backend.ov_config"),  # which is no lack of memory
    ],
)
def test_what_cannot_work_is_refused(run, setting, message):
    with pytest.raises(Unsupported, match=message):
        run("openvino", setting)

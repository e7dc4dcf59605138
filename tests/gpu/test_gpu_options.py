"""The options whose work is done by a GPU."""

import pytest
import torch
import transformers
from support import encoders, models
from support.commands import warning
from support.mock_hub import MockHub
from support.started import FORWARD, SHORT, effective, said

from steadybench.engines.pytorch import bettertransformer

pytestmark = pytest.mark.gpu


def error(found, expected):
    return ((found.float() - expected).norm() / expected.norm()).item()


def test_tf32_rounds_and_false_does_not(on_gpu, wide):
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("this GPU has no TF32")
    for allowed in (True, False):
        scenario = on_gpu(wide, FORWARD, f"backend.allow_tf32={allowed}")
        assert effective(scenario)["tf32"] == torch.backends.cudnn.allow_tf32 == allowed
        logits = scenario.call().logits
        scenario.engine.model.double()
        assert (error(logits, scenario.call().logits) > 5e-5) == allowed


@pytest.mark.parametrize(("asked", "name"), [("null", "float16"), ("bf16", "bfloat16")])
def test_autocast(on_gpu, llama, asked, name):
    scenario = on_gpu(llama, FORWARD, "backend.autocast_enabled=true", f"backend.autocast_dtype={asked}")
    assert scenario.call().logits.dtype == getattr(torch, name)
    assert effective(scenario)["autocast"] == name


def test_a_local_model_asks_no_hub_for_kernels(on_gpu, llama, monkeypatch):
    with MockHub() as hub:
        hub.faults = {"": 429}
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", hub.url)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
        scenario = on_gpu(llama, FORWARD)
        assert effective(scenario)["kernels"] == [] and not scenario.engine.base.use_kernels and not hub.requests
        hub.shutdown()


@pytest.mark.parametrize(("choice", "most"), [("bnb_8bit", 0.53), ("bnb_4bit", 0.3), ("bnb_nf4", 0.3)])
def test_bitsandbytes_shrinks_what_the_gpu_holds(bench_gpu, on_gpu, wide, llama, choice, most):
    result = bench_gpu(wide, f"quantization={choice}", "scenario.new_tokens=4").ok
    half, metrics = 2 * result["effective"]["parameters"], result["metrics"]
    assert result["effective"]["quantized_modules"] == 14 and not warning(result, "compute_dtype_differs")
    assert result["effective"]["compute_dtype"] == ("int8" if choice == "bnb_8bit" else "float16")
    assert 0.25 * half < metrics["memory.weights"]["value"] < most * half
    expected = on_gpu(llama, FORWARD).call().logits
    assert 1e-3 < error(on_gpu(llama, FORWARD, f"quantization={choice}").call().logits, expected) < 0.4


def test_double_quantization_saves_memory_under_lora(on_gpu, wide):
    options = ("quantization=bnb_nf4", "backend.peft_type=lora", "quantization.keep_in_fp32_modules=[norm]", *SHORT)
    single = on_gpu(wide, *options).engine.weight_bytes()
    scenario = on_gpu(wide, *options, "quantization.bnb_4bit_use_double_quant=true")
    found = effective(scenario)
    assert (found["double_quant"], found["adapter_modules"], found["compute_dtype"]) == (True, 4, "float16")
    assert scenario.engine.weight_bytes() < 0.95 * single


@pytest.mark.parametrize(("target", "method"), [("forward", "generate"), ("model", "forward"), ("regions", "generate")])
def test_inductor(bench_gpu, llama, target, method):
    options = ("backend.torch_compile=true", f"backend.torch_compile_target={target}", f"scenario.method={method}")
    result = bench_gpu(llama, *SHORT, *options).ok
    assert result["effective"]["compiled_graphs"] > 0 and result["metrics"]["compile.latency"]["value"] > 0
    assert not warning(result, "recompiled") and not warning(result, "recompile_limit")


def test_cuda_graphs_with_a_static_cache(bench_gpu, llama):
    options = ("backend.torch_compile=true", "backend.torch_compile_config.mode=reduce-overhead")
    run = bench_gpu(llama, *SHORT, *options, "backend.cache_implementation=static", "scenario.warmup_runs=3")
    result = run.ok
    assert result["effective"]["compiled_graphs"] > 0 and not warning(result, "recompiled")
    assert "skipping cudagraphs" not in next(run.folder.rglob("worker.log")).read_text()
    assert result["effective"]["skipped_cuda_graphs"] == 0 and not warning(result, "cuda_graphs_skipped")


def test_skipped_cuda_graphs_are_a_warning(on_gpu, llama, monkeypatch):
    def counting(self, hidden):
        self.calls.add_(1)  # a change to a tensor on the host, which no CUDA graph can replay
        return hidden

    mlp = transformers.models.llama.modeling_llama.LlamaMLP
    monkeypatch.setattr(mlp, "calls", torch.zeros(4), raising=False)
    monkeypatch.setattr(mlp, "forward", counting)
    options = "backend.torch_compile_config.options={triton.cudagraphs:true,graph_partition:false}"
    scenario = on_gpu(llama, FORWARD, "backend.torch_compile=true", options)
    assert effective(scenario)["skipped_cuda_graphs"] > 0 and said(scenario, "cuda_graphs_skipped")


def test_a_compiled_model_with_a_static_cache_is_not_waited_for_at_each_token(on_gpu, llama, monkeypatch):
    scenario = on_gpu(llama, *SHORT, "backend.torch_compile=true", "backend.cache_implementation=static")
    expected = scenario.call()
    monkeypatch.setattr(transformers.generation.utils.StopCheck, "__call__", None)  # the check that waits
    assert scenario.call().equal(expected)


def test_a_checkpoints_hybrid_cache_is_a_dynamic_one(on_gpu, tmp_path):
    folder = models.save_llama(tmp_path)
    transformers.GenerationConfig(cache_implementation="hybrid").save_pretrained(folder)
    scenario = on_gpu(folder, *SHORT, "backend.torch_compile=true")
    assert effective(scenario)["cache"] == "dynamic" and not said(scenario, "not_applicable")


@pytest.mark.parametrize("method", ["forward", "generate"])
def test_deepspeeds_cuda_graph_applies_to_forward_alone(bench_gpu, llama, bert, method):
    pytest.importorskip("deepspeed")
    options = ("backend.deepspeed_inference=true", "backend.deepspeed_inference_config.enable_cuda_graph=true")
    result = bench_gpu(bert if method == "forward" else llama, *options).ok
    assert (
        result["effective"]["deepspeed_cuda_graph"] == (method == "forward") != bool(warning(result, "not_applicable"))
    )


def test_a_static_cache_compiles_by_itself_unless_told_not_to(bench_gpu, llama):
    result = bench_gpu(llama, *SHORT, "backend.cache_implementation=static").ok
    assert result["effective"]["compiled_graphs"] > 0 and warning(result, "compiled_by_library")
    off = "scenario.generate_kwargs.disable_compile=true"
    assert bench_gpu(llama, *SHORT, "backend.cache_implementation=static", off).ok["effective"]["compiled_graphs"] == 0


def test_an_offloaded_cache(on_gpu, llama):
    assert effective(on_gpu(llama, *SHORT, "backend.cache_implementation=offloaded"))["cache"] == "offloaded"


def test_a_device_map(on_gpu, llama):
    expected = on_gpu(llama, FORWARD, "backend.device_map=auto").call().logits
    scenario = on_gpu(llama, FORWARD, "backend.device_map={model:0,lm_head:cpu}")
    torch.testing.assert_close(scenario.call().logits, expected)
    assert effective(scenario)["device_map"] == {"model": "cuda:0", "lm_head": "cpu"} and said(scenario, "offloaded")
    assert effective(on_gpu(llama, "backend.device=cpu", "backend.device_map=auto"))["device"] == "cpu"


@pytest.mark.parametrize("model_type", ["bert", "vit"])
@pytest.mark.parametrize(("activation", "computed_as"), [("relu", "relu"), ("gelu", "gelu_pytorch_tanh")])
def test_the_fused_encoder_keeps_the_output_but_for_gelu(model_type, activation, computed_as):
    model, reference = (encoders.build(model_type, hidden_act=name).cuda() for name in (activation, computed_as))
    inputs, real = encoders.inputs(model_type)
    inputs = {name: tensor.cuda() for name, tensor in inputs.items()}
    bettertransformer.fuse(model)
    with torch.no_grad():
        assert (model(**inputs).last_hidden_state - reference(**inputs).last_hidden_state)[real].abs().max() < 1e-4


def test_bettertransformer_skips_padding(on_gpu, bert):
    options = ("backend.to_bettertransformer=true", "backend.torch_dtype=fp16", "scenario.input_shapes.padding=0.5")
    scenario = on_gpu(bert, *options)
    found = effective(scenario)
    assert found["bettertransformer"] and found["skips_padding"] and said(scenario, "gelu_approximated")

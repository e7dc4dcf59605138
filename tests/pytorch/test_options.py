"""Each option is seen in what the model does, and then in `effective`."""

from types import SimpleNamespace

import pytest
import torch
import transformers
from support import models
from support.commands import QUICK
from support.started import FORWARD, effective, said

from steadybench.engines.pytorch.loading import Attention
from steadybench.engines.pytorch.precision import Tf32


def operators(call):
    with torch.profiler.profile() as profile:
        call()
    return " ".join(event.name for event in profile.events())


def test_the_defaults_turn_nothing_on(start, llama):
    scenario = start(llama)
    record = scenario.finish()
    expected = {"adapter_modules": 0, "compiled_graphs": 0, "quantized_modules": 0, "autocast": None}
    expected |= {"bettertransformer": False, "tf32": False, "eval_mode": True, "cache": "dynamic"}
    assert expected.items() <= record["effective"].items()
    assert not record["timings"]


@pytest.mark.parametrize(("asked", "name"), [("fp16", "float16"), ("bf16", "bfloat16"), ("auto", "float32")])
def test_dtype(start, llama, asked, name):
    scenario = start(llama, FORWARD, f"backend.torch_dtype={asked}")
    assert scenario.call().logits.dtype == getattr(torch, name)
    found = effective(scenario)
    assert found["dtype"] == found["output_dtype"] == name


def test_the_default_dtype_is_the_checkpoints(start, llama, tmp_path):
    transformers.AutoModelForCausalLM.from_pretrained(llama, dtype=torch.bfloat16).save_pretrained(tmp_path)
    assert effective(start(tmp_path))["dtype"] == "bfloat16"
    assert effective(start(tmp_path, "backend.torch_dtype=fp32"))["dtype"] == "float32"


def test_weights_in_another_dtype_than_asked_are_reported(start, llama):
    scenario = start(llama, "backend.torch_dtype=bf16")
    scenario.engine.model.float()
    assert effective(scenario)["dtype"] == "float32"
    assert "bfloat16 was asked for" in said(scenario, "dtype_differs")


def test_a_device_map_offloads_a_layer_and_keeps_the_output(start, llama):
    whole = start(llama, FORWARD)
    logits, size = whole.call().logits, whole.engine.weight_bytes()
    scenario = start(llama, FORWARD, "backend.device_map={model:cpu,lm_head:disk}")
    assert torch.equal(scenario.call().logits, logits)
    assert scenario.engine.weight_bytes() == size - 256 * 64 * 4
    assert effective(scenario)["device_map"] == {"model": "cpu", "lm_head": "disk"}
    assert "16,384 parameters are offloaded" in said(scenario, "offloaded")


def test_auto_fits_the_model_into_the_memory_that_it_is_given(start, llama):
    assert effective(start(llama, "backend.device_map=auto"))["offloaded_parameters"] == 0
    scenario = start(llama, "backend.device_map=auto", "backend.model_kwargs.max_memory={cpu:300000}")
    assert "disk" in effective(scenario)["device_map"].values()


def test_a_device_map_must_fit_the_model(refusal, llama):
    assert "Did you mean lm_head" in refusal(llama, "backend.device_map={model:cpu,lmhead:cpu}")
    assert "lm_head.weight no place" in refusal(llama, "backend.device_map={model:cpu}")


@pytest.mark.parametrize("evaluating", [True, False])
def test_eval_mode_decides_whether_dropout_runs(start, bert, evaluating):
    scenario = start(bert, f"backend.eval_mode={evaluating}")
    assert torch.equal(scenario.call().logits, scenario.call().logits) == evaluating
    assert effective(scenario)["eval_mode"] == evaluating


def test_low_cpu_mem_usage_is_reported_as_ignored(start, llama):
    scenario = start(llama, "backend.low_cpu_mem_usage=false")
    assert effective(scenario)["low_cpu_mem_usage"] is True
    assert "built empty" in said(scenario, "option_ignored")


@pytest.mark.parametrize("key", ["attn_implementation", "model_kwargs.attn_implementation"])
@pytest.mark.parametrize("name", ["eager", "sdpa"])
def test_attention(start, llama, key, name):
    scenario = start(llama, FORWARD, f"backend.{key}={name}")
    assert ("scaled_dot_product" in operators(scenario.call)) == (name == "sdpa")
    assert effective(scenario)["attention"] == name


def test_attention_that_cannot_run_is_refused(refusal, llama):
    assert "CUDA GPU" in refusal(llama, "backend.attn_implementation=flash_attention_2")
    message = refusal(llama, "backend.attn_implementation=spda")
    assert message.startswith("backend.attn_implementation cannot be applied") and "sdpa" in message


def test_a_step_that_fails_names_its_key(refusal, llama, monkeypatch):
    monkeypatch.setattr(Attention, "prepare", lambda self, loader: [][0])
    assert refusal(llama).startswith("backend.attn_implementation cannot be applied: list index out of range.")


@pytest.mark.parametrize("model", ["llama", "t5"])
def test_a_static_cache(start, request, model):
    scenario = start(request.getfixturevalue(model), "backend.cache_implementation=static")
    output = scenario.call(return_dict_in_generate=True)
    (cache,) = [part for part in output.values() if isinstance(part, transformers.Cache)]
    assert type(getattr(cache, "self_attention_cache", cache)) is transformers.StaticCache
    assert effective(scenario)["cache"] == "static"
    assert not said(scenario, "cache_differs")


def test_a_cache_that_is_not_used_is_reported(start, refusal, llama):
    static = "backend.cache_implementation=static"
    assert "backend.cache_implementation" in said(start(llama, FORWARD, static), "not_applicable")
    scenario = start(llama, static, "scenario.generate_kwargs.use_cache=false")
    assert effective(scenario)["cache"] is None
    assert "used none" in said(scenario, "cache_differs")
    assert "CUDA GPU" in refusal(llama, "backend.cache_implementation=offloaded")


@pytest.mark.parametrize("method", ["forward", "generate"])
@pytest.mark.parametrize(("asked", "name"), [("null", "bfloat16"), ("fp16", "float16")])
def test_autocast_on_the_cpu(start, llama, method, asked, name):
    options = ("backend.autocast_enabled=true", f"backend.autocast_dtype={asked}")
    scenario = start(llama, f"scenario.method={method}", *options)
    seen = set()
    scenario.engine.model.lm_head.register_forward_hook(lambda _, args, output: seen.add(output.dtype))
    scenario.loop.call()
    assert seen == {getattr(torch, name)}
    assert not torch.is_autocast_enabled("cpu")
    found = effective(scenario)
    assert (found["dtype"], found["autocast"], found["output_dtype"]) == ("float32", name, name)


def test_tf32_is_noted_on_a_cpu(start, llama):
    scenario = start(llama, "backend.allow_tf32=true")
    assert effective(scenario)["tf32"] is False and not torch.backends.cuda.matmul.allow_tf32
    assert "backend.allow_tf32" in said(scenario, "not_applicable")


@pytest.mark.parametrize("allowed", [True, False])
def test_tf32_sets_both_flags_for_a_gpu_and_puts_them_back(start, llama, allowed):
    def flags():
        return torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32

    before, engine = flags(), start(llama, f"backend.allow_tf32={allowed}").engine
    Tf32(SimpleNamespace(config=engine.config, session=engine.session, device=torch.device("cuda"))).prepare({})
    assert flags() == (allowed, allowed)
    engine.session.cleanup.close()
    assert flags() == before


@pytest.mark.slow
def test_options_add_up_in_a_real_worker_and_show_in_the_heading(bench, tmp_path):
    run = bench(
        f"backend.model={models.save_llama(tmp_path / 'one', num_hidden_layers=1)}",
        *QUICK,
        FORWARD,
        "backend.device=cpu",
        "backend.peft_type=lora",
        "backend.autocast_enabled=true",
        "backend.torch_compile=true",
        "backend.torch_compile_config.backend=eager",
    )
    metrics = run.ok["metrics"]
    assert 0 < metrics["compile.latency"]["value"] < metrics["first_call.latency"]["value"]
    assert run.ok["effective"]["output_dtype"] == "bfloat16"
    for words in ("adapters in 2 layers", "1 compiled graph", "autocast bfloat16", "Compile"):
        assert words in " ".join(run.out.split())

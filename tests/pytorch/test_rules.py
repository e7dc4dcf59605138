"""What is settled or refused from the config alone."""

import pytest

from steadybench.config.experiment import Experiment
from steadybench.core.errors import ConfigError

FUSED = {"to_bettertransformer": True}
NF4 = {"_target_": "steadybench.config.quantization.BnbConfig", "load_in_4bit": True}


def build(groups=None, **backend):
    return Experiment.from_dict({"backend": {"model": "m", **backend}, **(groups or {})})


@pytest.mark.parametrize(
    ("backend", "groups", "words"),
    [
        (FUSED | {"torch_compile": True}, {}, "backend.torch_compile"),
        (FUSED | {"attn_implementation": "sdpa"}, {}, "eager attention"),
        (FUSED | {"model_kwargs": {"attn_implementation": "sdpa"}}, {}, "eager attention"),
        (FUSED | {"autocast_enabled": True}, {}, "autocast"),
        (FUSED | {"eval_mode": False}, {}, "dropout"),
        (FUSED | {"peft_type": "lora"}, {}, "backend.peft_type"),
        (FUSED, {"quantization": NF4}, "quantization=bnb"),
        ({"attn_implementation": "sdpa", "model_kwargs": {"attn_implementation": "eager"}}, {}, "differ"),
        (
            {"cache_implementation": "static"},
            {"scenario": {"generate_kwargs": {"cache_implementation": "dynamic"}}},
            "differ",
        ),
        ({"device": "cpu", "device_map": 0}, {}, "computes on cuda:0"),
        ({"device": "cuda", "device_map": {"": "cpu"}}, {}, "computes on cpu"),
        ({"device": "cuda:1", "device_map": "auto"}, {}, "device_ids"),
        ({"torch_compile": True, "torch_compile_config": {"mode": "default", "options": {"a": 1}}}, {}, "Keep one"),
        ({"quantization_config": {"load_in_8bit": True}}, {"quantization": NF4}, "both choose"),
        ({"quantization_config": {"bits": 4}}, {}, "quant_method"),
        ({"quantization_config": {"quant_method": "bnb"}}, {}, "Exactly one"),
        ({"quantization_config": {"load_in_8bit": True, "torch_dtype": "bf16"}, "torch_dtype": "fp16"}, {}, "Keep one"),
        ({"quantization_config": {"quant_method": "torchao"}, "quantization_scheme": "bnb"}, {}, "differ"),
    ],
)
def test_a_combination_that_cannot_work_is_refused(backend, groups, words):
    assert words in build(groups, **backend).refusal


@pytest.mark.parametrize(
    ("backend", "words"),
    [
        ({"cache_implementation": "statik"}, "Did you mean static"),
        ({"autocast_dtype": "fp32"}, "float16, bfloat16"),
        ({"torch_compile_target": "region"}, "Did you mean regions"),
        ({"torch_compile_config": {"full_graph": True}}, "Did you mean fullgraph"),
        ({"torch_compile_config": {"recompile_limit": 0}}, "1 or more"),
        ({"device_map": "gpu"}, "auto"),
        ({"device_map": {"model": "auto"}}, "disk"),
        ({"quantization_config": {"load_in_4bit": True, "bnb_4bit_quant_typ": "nf4"}}, "mean bnb_4bit_quant_type"),
        ({"quantization_config": {"load_in_4bit": True, "bnb_4bit_quant_type": "int4"}}, "fp4, nf4"),
    ],
)
def test_a_wrong_key_or_value_stops_everything(backend, words):
    with pytest.raises(ConfigError, match=words):
        build(**backend)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("autocast_dtype", "bf16"),
        ("torch_compile_target", "model"),
        ("torch_compile_config", {"dynamic": True}),
        ("peft_config", {"r": 2}),
    ],
)
def test_a_key_whose_switch_is_off_is_noted(key, value):
    (notice,) = build(**{key: value}).notices
    assert notice["code"] == "not_applicable" and f"backend.{key}" in notice["message"]


@pytest.mark.parametrize("named", [{}, {"quant_method": "bnb"}, {"quant_method": "bitsandbytes"}])
def test_a_bitsandbytes_map_becomes_the_group(named):
    settings = {"load_in_4bit": True, "bnb_4bit_compute_dtype": "bf16", "llm_int8_skip_modules": ["up_proj"]}
    experiment = build(quantization_config=settings | named)
    group = experiment.quantization
    assert (group.target_dtype, group.torch_dtype, group.skip_modules) == ("int4", "bfloat16", ["up_proj"])
    assert experiment.backend.quantization_config["quant_method"] == "bitsandbytes"
    assert not experiment.notices and group.llm_int8_threshold == 6


@pytest.mark.parametrize(("given", "threshold"), [({}, 0), ({"llm_int8_threshold": 3}, 3)])
def test_the_deprecated_scheme_warns_and_sets_the_method(given, threshold):
    experiment = build(quantization_scheme="bnb", quantization_config={"load_in_8bit": True, **given})
    assert experiment.quantization.llm_int8_threshold == threshold
    assert [notice["code"] for notice in experiment.notices] == ["deprecated"]
    assert build(quantization_scheme="gptq").backend.quantization_config == {"quant_method": "gptq"}


def test_a_device_map_chooses_the_device():
    assert build(device_map=1).backend.device == "cuda:1"
    assert build(device_map={"a": "disk", "b": "cpu"}).backend.device == "cpu"
    assert build(device_map="auto").backend.device is None

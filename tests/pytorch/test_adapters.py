import pytest
import torch
from support.started import FORWARD, effective, said

from steadybench.core.errors import Unsupported

LORA = "backend.peft_type=lora"
ACTIVE = "backend.peft_config.init_lora_weights=false"  # by default a fresh adapter adds zero


def test_lora_changes_the_output_by_the_layers_that_it_is_given(start, llama):
    plain = start(llama, FORWARD)
    logits, count = plain.call().logits, effective(plain)["parameters"]
    scenario = start(
        llama, FORWARD, LORA, ACTIVE, "backend.peft_config={r:2,target_modules:[up_proj],lora_dropout:0.5}"
    )
    assert not torch.allclose(scenario.call().logits, logits, atol=1e-3)
    assert torch.equal(scenario.call().logits, scenario.call().logits)  # its dropout is off too
    added = 2 * 2 * (64 + 128)
    expected = {"adapter_modules": 2, "peft_type": "LORA", "adapter_parameters": added, "parameters": count + added}
    assert expected.items() <= effective(scenario).items()


@pytest.mark.parametrize("method", ["forward", "generate"])
def test_lora_on_a_4_bit_base(start, llama, method):
    scenario = start(llama, f"scenario.method={method}", "quantization=bnb_nf4", LORA, ACTIVE)
    layer, added = scenario.engine.base.model.layers[0].self_attn.q_proj, []
    layer.lora_B["default"].register_forward_hook(lambda _, args, output: added.append(output))
    scenario.call()
    assert added[0].any() and type(layer.base_layer.weight).__name__ == "Params4bit"
    expected = {"adapter_modules": 4, "quantized_modules": 14, "quantization": "nf4", "output_dtype": "float16"}
    assert expected.items() <= effective(scenario).items()


@pytest.mark.parametrize(
    ("name", "settings", "layers"),
    [
        ("IA3", "{}", 6),
        ("LOHA", "{target_modules:[q_proj]}", 2),
        ("ADAPTION_PROMPT", "{adapter_len:2,adapter_layers:1}", 1),
    ],
)
def test_other_types(start, llama, name, settings, layers):
    found = effective(start(llama, FORWARD, f"backend.peft_type={name}", f"backend.peft_config={settings}"))
    assert (found["peft_type"], found["adapter_modules"]) == (name, layers)


@pytest.mark.parametrize("model", ["llama", "t5"])
@pytest.mark.parametrize("name", ["PREFIX_TUNING", "PROMPT_TUNING", "P_TUNING"])
@pytest.mark.slow
def test_virtual_tokens_reach_generate(start, request, model, name):
    def first_logits(scenario):
        return scenario.call(return_dict_in_generate=True, output_logits=True).logits[0]

    folder = request.getfixturevalue(model)
    plain = first_logits(start(folder))
    scenario = start(folder, f"backend.peft_type={name}", "backend.peft_config.num_virtual_tokens=5")
    assert not torch.allclose(first_logits(scenario), plain, atol=1e-4)
    assert scenario.first_call["new_tokens"] == len(scenario.first_call["token_times"]) == 3
    expected = {"adapter_modules": 1, "virtual_tokens": 5, "output_dtype": "float32"}
    assert expected.items() <= effective(scenario).items()


@pytest.mark.parametrize("name", ["LORA", "PROMPT_TUNING"])
def test_an_encoder_takes_adapters(start, bert, name):
    scenario = start(bert, f"backend.peft_type={name}")
    assert effective(scenario)["adapter_modules"] == (4 if name == "LORA" else 1)
    assert not said(scenario, "dtype_differs")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["backend.peft_type=lorra"], "Did you mean LORA"),
        ([LORA, "backend.peft_config.lora_alfa=2"], "Did you mean lora_alpha"),
        ([LORA, "backend.peft_config.target_modules=[q_proj,v_prj]"], "Did you mean v_proj"),
        (["backend.peft_type=adalora"], "total_step"),
        (["backend.peft_type=prompt_tuning", "backend.peft_config.num_virtual_tokens=120"], "context of 128"),
    ],
)
def test_bad_settings_are_refused(refusal, llama, options, words):
    assert words in refusal(llama, *options)


def test_a_layer_that_peft_cannot_adapt_is_refused(start, llama):
    with pytest.raises(Unsupported, match="peft cannot add LORA"):
        start(llama, LORA, "backend.peft_config.target_modules=[norm]")

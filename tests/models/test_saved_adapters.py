"""An adapter that peft saved. The truth is the model that saved it."""

import copy
import json
import shutil

import peft
import pytest
import torch
import transformers
from huggingface_hub import constants
from support import adapters, models, zoo
from support.commands import QUICK
from support.started import FORWARD, SHORT, effective, said

from steadybench.core.errors import PointFailure, Unsupported

MERGE = "backend.merge_adapter=true"


@pytest.fixture(scope="module")
def lora(llama, tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("adapters") / "lora", adapters.trained(llama)
    model.save_pretrained(folder)
    return folder, model


@pytest.fixture
def start(live):
    return lambda *overrides: live(*SHORT[1:], "scenario.efficiency=false", *overrides)


def outputs(scenario):
    return torch.from_numpy(scenario.engine.predict(scenario.engine.workload.inputs)["logits"])


def gives(scenario, model):
    return torch.allclose(outputs(scenario), adapters.logits(model, scenario), atol=1e-4)


def divergence(scenario):
    return scenario.engine.subject.drift(scenario.engine.workload, scenario.config)(scenario.engine)["scores"]["kl"]


def edited(folder, place, **changes):
    path = shutil.copytree(folder, place, dirs_exist_ok=True) / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    return place


@pytest.mark.parametrize(
    "way",
    [
        "backend.model={base} backend.adapter={adapter}",
        "backend.model={adapter}",
        "backend.adapter={adapter}/",
        "backend.model={adapter}/adapter_model.safetensors",
        "backend.model={base} backend.adapter={adapter}/adapter_config.json",
    ],
)
def test_however_it_is_named_it_changes_the_outputs_and_shows(start, llama, lora, way):
    scenario = start(FORWARD, *way.format(base=llama, adapter=lora[0]).split())
    assert gives(scenario, lora[1]) and not gives(scenario, transformers.LlamaForCausalLM.from_pretrained(llama))
    expected = {"adapter": str(lora[0]), "peft_type": "LORA", "adapter_merged": False, "adapter_modules": 4}
    assert (expected | {"adapter_parameters": 4 * 2 * 128}).items() <= effective(scenario).items()
    assert not scenario.session.warnings


def test_merged_it_gives_the_same_tokens_from_the_plain_layers(start, llama, lora):
    parameters = effective(start(FORWARD, f"backend.model={llama}"))["parameters"]
    unmerged = start(f"backend.model={lora[0]}", SHORT[0]).call()
    scenario = start(f"backend.model={lora[0]}", SHORT[0], MERGE)
    assert torch.equal(scenario.call(), unmerged) and gives(scenario, lora[1])
    assert {"adapter_merged": True, "adapter_modules": 0, "parameters": parameters}.items() <= effective(
        scenario
    ).items()
    assert "backend.merge_adapter" in said(start(FORWARD, f"backend.model={llama}", MERGE), "not_applicable")


@pytest.mark.slow
@pytest.mark.parametrize("merge", [False, True])
@pytest.mark.parametrize(
    "config",
    [
        peft.LoraConfig(use_dora=True),
        peft.LoraConfig(init_lora_weights="pissa"),
        peft.IA3Config(task_type="CAUSAL_LM"),
        peft.LoraConfig(target_modules=["embed_tokens", "q_proj"]),
    ],
    ids=["dora", "pissa", "ia3", "embedding"],
)
def test_other_kinds(start, llama, tmp_path, config, merge):
    model = adapters.trained(llama, copy.deepcopy(config))
    model.save_pretrained(tmp_path)
    assert gives(start(FORWARD, f"backend.model={tmp_path}", f"backend.merge_adapter={merge}"), model)


@pytest.mark.slow
@pytest.mark.parametrize("merge", [False, True])
def test_on_a_checkpoint_that_torchao_saved(start, llama, lora, tmp_path, merge):
    config = transformers.TorchAoConfig(pytest.importorskip("torchao.quantization").Int8WeightOnlyConfig())
    transformers.LlamaForCausalLM.from_pretrained(llama, quantization_config=config).save_pretrained(tmp_path)
    scenario = start(
        FORWARD, f"backend.model={tmp_path}", f"backend.adapter={lora[0]}", f"backend.merge_adapter={merge}"
    )
    truth = adapters.logits(lora[1], scenario)
    assert (outputs(scenario) - truth).norm() < 0.05 * truth.norm() and effective(scenario)["quantized_modules"] == 14


@pytest.mark.slow
@pytest.mark.parametrize("merge", [False, True])
def test_on_a_4_bit_base(start, llama, lora, merge):
    words = (FORWARD, f"backend.model={llama}", "quantization=bnb_nf4")
    scenario = start(*words, f"backend.adapter={lora[0]}", f"backend.merge_adapter={merge}")
    truth, found = adapters.logits(lora[1], scenario), outputs(scenario)
    assert effective(scenario)["quantized_modules"] == 14
    assert (found - truth).norm() < 0.5 * (outputs(start(*words)) - truth).norm()


@pytest.mark.parametrize("merge", [pytest.param(False, marks=pytest.mark.slow), True])
def test_onnx_runtime_exports_it(start, llama, lora, merge):
    words = (FORWARD, "backend=onnxruntime", f"backend.model={llama}", f"backend.adapter={lora[0]}")
    scenario = start(*words, f"backend.merge_adapter={merge}")
    assert gives(scenario, lora[1])
    expected = {"adapter": str(lora[0]), "adapter_merged": merge, "adapter_modules": 0 if merge else 4}
    assert (expected | {"model_class": "LlamaForCausalLM"}).items() <= effective(scenario).items()


def test_a_trained_head_chooses_the_task_and_its_labels(start, tmp_path):
    base = models.save_bert(tmp_path / "base", transformers.BertForPreTraining)
    config, head = peft.LoraConfig(task_type="SEQ_CLS"), transformers.AutoModelForSequenceClassification
    model = adapters.trained(base, config, head, num_labels=5)
    model.save_pretrained(tmp_path / "adapter", safe_serialization=False)
    for options in ((), (MERGE, "backend.to_bettertransformer=true")):
        scenario = start(f"backend.model={tmp_path / 'adapter'}", *options)
        assert gives(scenario, model) and outputs(scenario).shape == (1, 5)
        assert effective(scenario)["task"] == "text-classification" and not scenario.session.warnings


def test_added_tokens_and_their_tokenizer_come_with_it(start, llama, tmp_path):
    base = transformers.LlamaForCausalLM.from_pretrained(llama)
    base.resize_token_embeddings(260, mean_resizing=False)
    model = adapters.trained(base, peft.LoraConfig(modules_to_save=["embed_tokens", "lm_head"]))
    model.save_pretrained(zoo.save_tokenizer(tmp_path))
    scenario = start(FORWARD, f"backend.model={llama}", f"backend.adapter={tmp_path}")
    assert gives(scenario, model) and outputs(scenario).shape[-1] == 260
    assert scenario.finish()["resolved"]["processor"] == str(tmp_path)


def test_virtual_tokens_generate_and_cannot_be_merged(start, llama, tmp_path):
    model = adapters.trained(llama, peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=5))
    model.save_pretrained(tmp_path)
    scenario = start(f"backend.model={tmp_path}", SHORT[0])
    assert gives(scenario, model) and effective(scenario)["virtual_tokens"] == 5
    with pytest.raises(Unsupported, match=r"cannot be merged.*Remove backend\.merge_adapter"):
        start(f"backend.model={tmp_path}", MERGE)


def test_one_beside_the_weights_runs_once_and_gives_way_with_a_word(start, llama, lora, tmp_path):
    both = edited(lora[0], shutil.copytree(llama, tmp_path / "both"), base_model_name_or_path="gone/away")
    scenario = start(FORWARD, f"backend.model={both}")
    assert gives(scenario, lora[1]) and effective(scenario)["adapter"] == str(both) and not scenario.session.warnings
    other = adapters.trained(llama, seed=1)
    other.save_pretrained(tmp_path / "other")
    scenario = start(FORWARD, f"backend.model={both}", f"backend.adapter={tmp_path / 'other'}")
    assert gives(scenario, other) and f"did not run: {both}." in said(scenario, "adapter_skipped")
    assert f"trained on {llama}" in said(scenario, "other_base")


def test_those_in_subfolders_are_named(start, llama, lora, tmp_path):
    folder = shutil.copytree(llama, tmp_path / "llama")
    shutil.copytree(lora[0], folder / "adapters/french")
    advice = said(start(FORWARD, f"backend.model={folder}"), "adapter_skipped").rpartition(" set ")[2].rstrip(".")
    scenario = start(FORWARD, f"backend.model={folder}", advice)
    assert gives(scenario, lora[1]) and not scenario.session.warnings
    with pytest.raises(PointFailure, match=f"holds adapters: .*backend.adapter={folder}/adapters/french"):
        start(f"backend.model={folder}/adapters")


@pytest.mark.slow
def test_from_the_hub_and_then_from_its_cache(start, empty_hub, llama, lora, tmp_path, monkeypatch):
    alone = edited(lora[0], tmp_path / "alone", base_model_name_or_path="acme/base")
    both = edited(alone, shutil.copytree(llama, tmp_path / "both"))
    nested = shutil.copytree(llama, tmp_path / "nested")
    shutil.copytree(alone, nested / "french")
    repositories = {"base": llama, "alone": alone, "both": both, "nested": nested}
    empty_hub.repositories = {f"acme/{name}": {"main": folder} for name, folder in repositories.items()}
    for offline in (False, True):
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)
        for word in ("backend.model=acme/alone", "backend.model=acme/both", "backend.adapter=acme/nested/french"):
            scenario = start(FORWARD, word)
            assert gives(scenario, lora[1]) and effective(scenario)["adapter"] == word.partition("=")[2]
            assert not scenario.session.warnings
        assert "=acme/nested/french." in said(start(FORWARD, "backend.model=acme/nested"), "adapter_skipped")


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({}, ["model.overrides.num_hidden_layers=1"], r"does not fit.*no place.*layers\.1"),
        ({}, ["backend.task=feature-extraction"], "does not fit this LlamaModel"),
        ({"r": 4}, [], "does not fit.*size mismatch"),
        ({"target_modules": ["q_proj", "v_proj", "up_proj"]}, [], "does not fit.*lacks 4 tensors"),
        ({"peft_type": "NOVEL"}, [], "peft_type NOVEL, which peft .* does not know"),
        ({"base_model_name_or_path": None}, [], "does not say which model.*backend.adapter="),
        ({"base_model_name_or_path": "/trained/elsewhere"}, [], "trained on /trained/elsewhere.*backend.adapter="),
        ({}, ["backend.peft_type=lora"], "backend.peft_type cannot be combined"),
        ({}, ["backend.to_bettertransformer=true"], "add backend.merge_adapter=true"),
        ({}, ["backend.device_map={model:cpu,lm_head:disk}"], "offloaded"),
    ],
)
def test_one_that_cannot_run_whole_is_refused(start, lora, tmp_path, changes, options, message):
    with pytest.raises((Unsupported, PointFailure), match=message):
        start(FORWARD, f"backend.model={edited(lora[0], tmp_path / 'edited', **changes)}", *options)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("adapter_model.safetensors", "cut short", "damaged or incomplete"),
        ("adapter_model.safetensors", None, "has no adapter_model.safetensors"),
        ("adapter_config.json", "{", "not valid JSON"),
        ("adapter_config.json", None, "has no adapter_config.json"),
    ],
)
def test_a_damaged_one_is_named(start, llama, lora, tmp_path, name, content, message):
    path = edited(lora[0], tmp_path / "edited") / name
    path.write_text(content) if content else path.unlink()
    with pytest.raises(PointFailure, match=message):
        start(f"backend.model={llama}", f"backend.adapter={path.parent}")


def test_a_config_that_a_newer_peft_or_an_editor_saved(start, lora, tmp_path):
    path = edited(lora[0], tmp_path / "edited", use_novelty=True) / "adapter_config.json"
    path.write_text(path.read_text().replace(", ", ",\r\n"))
    scenario = start(FORWARD, f"backend.model={path.parent}")
    assert gives(scenario, lora[1]) and "ignores use_novelty" in said(scenario, "option_ignored")
    path.write_text(path.read_text(), encoding="utf-8-sig")
    with pytest.raises(PointFailure, match=r"peft cannot read .*adapter_config\.json: .*BOM"):
        start(FORWARD, f"backend.model={path.parent}")


@pytest.mark.parametrize(
    "words",
    [
        ["model=llama_tiny"],
        ["model=custom", "model.factory=a:b"],
        ["model=custom", "model.factory=a:b", "backend=python"],
        ["backend=onnxruntime", "backend.model=a/b", "backend.onnx_file=model.onnx"],
    ],
)
def test_what_cannot_take_one_refuses_it_by_name(live, lora, words):
    with pytest.raises(Unsupported, match=r"backend\.adapter"):
        live(*words, f"backend.adapter={lora[0]}")


def test_the_reference_for_drift_has_it_and_follows_its_files(start, llama, tmp_path):
    words = (FORWARD, f"backend.model={llama}", f"backend.adapter={tmp_path}/a", "scenario.drift=true")
    (tmp_path / "text.txt").write_text("w1 w2 w3 w4")
    for seed in (0, 1):
        adapters.trained(llama, seed=seed).save_pretrained(zoo.save_tokenizer(tmp_path / "a"))
        scenario = start(*words, f"scenario.drift_data={tmp_path}/text.txt", MERGE)
        assert divergence(scenario) < 1e-8


@pytest.mark.slow
def test_on_a_quantized_checkpoint_the_reference_is_the_original_with_the_adapter(start, llama, lora, tmp_path):
    nf4 = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    transformers.LlamaForCausalLM.from_pretrained(llama, quantization_config=nf4).save_pretrained(tmp_path / "nf4")
    adapter = zoo.save_tokenizer(edited(lora[0], tmp_path / "adapter", base_model_name_or_path=str(tmp_path / "nf4")))
    words = (FORWARD, f"backend.adapter={adapter}", "scenario.drift=true")
    saved = divergence(start(*words, f"scenario.drift_reference={llama}"))
    on_loading = start(
        *words, f"backend.model={llama}", "quantization=bnb_nf4", "quantization.bnb_4bit_compute_dtype=fp32"
    )
    assert saved == pytest.approx(divergence(on_loading), rel=0.05)


@pytest.mark.slow
def test_resume_measures_a_retrained_one_again_and_the_header_names_it(bench, llama, tmp_path):
    words = (f"backend.model={llama}", f"backend.adapter={tmp_path}/a", FORWARD, "resume=true", *QUICK)
    adapters.trained(llama).save_pretrained(tmp_path / "a")
    run = bench(*words)
    first = run.ok
    assert "LORA adapter" in run.out and "unmerged" in run.out and bench(*words).ok == first
    adapters.trained(llama, seed=1).save_pretrained(tmp_path / "a")
    assert bench(*words).ok["created_at"] != first["created_at"]

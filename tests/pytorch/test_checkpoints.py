"""What a checkpoint, or a library's default, does to the work without being asked."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import peft
import pytest
import torch
import transformers
from support import models
from support.commands import QUICK
from support.mock_hub import MockHub
from support.started import FORWARD, effective, said
from transformers.integrations import hub_kernels

from steadybench.core.errors import Unsupported
from steadybench.engines.pytorch import bnb_internals

NF4 = "quantization=bnb_nf4"
SUPPORT = Path(models.__file__).parent


def with_settings(llama, tmp_path, **settings):
    folder = shutil.copytree(llama, tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps(settings))
    return folder


@pytest.mark.parametrize(
    ("key", "value"),
    [("use_cache", False), ("guidance_scale", 2.0), ("repetition_penalty", 1.1)],
)
def test_decoding_that_the_checkpoint_chose_is_shown_and_its_advice_undoes_it(start, llama, tmp_path, key, value):
    folder = with_settings(llama, tmp_path, **{key: value})
    scenario = start(folder)
    found = effective(scenario)
    assert {"use_cache": found["use_cache"], **found["decoding"]} == {"use_cache": True, key: value}
    advice = said(scenario, "checkpoint_decoding").partition("add ")[2].partition(". To")[0]
    undone = start(folder, advice)
    assert {"use_cache": True, "decoding": {}, "cache": "dynamic"}.items() <= effective(undone).items()
    assert not undone.session.warnings


def test_settings_that_greedy_decoding_never_reads_are_not_shown(start, llama, tmp_path):
    idle = {"do_sample": True, "temperature": 0.6, "top_k": 5, "num_beams": 4, "length_penalty": 2.0, "max_length": 99}
    scenario = start(with_settings(llama, tmp_path, **idle, suppress_tokens=[7], eos_token_id=2))
    assert effective(scenario)["decoding"] == {} and not scenario.session.warnings


def test_sampling_brings_the_checkpoints_filters_with_it(start, llama, tmp_path):
    folder = with_settings(llama, tmp_path, do_sample=True, top_p=0.9)
    scenario = start(folder, "scenario.generate_kwargs.do_sample=true")
    assert effective(scenario)["decoding"] == {"do_sample": True, "top_p": 0.9}
    assert "work: top_p=0.9. " in said(scenario, "checkpoint_decoding")


@pytest.mark.slow
def test_what_the_user_chose_is_in_the_header_with_no_warning(bench, llama):
    options = "scenario.generate_kwargs={use_cache:false,num_beams:2,do_sample:true,top_p:0.5}"
    run = bench(f"backend.model={llama}", options, "scenario.new_tokens=2", "scenario.efficiency=false", *QUICK)
    assert run.ok["effective"]["use_cache"] is False
    assert "2 out · no cache · sampling · 2 beams · top_p=0.5" in run.out and "checkpoint_decoding" not in run.out


def test_use_cache_in_the_config_is_not_ignored_in_silence(start, llama):
    scenario = start(llama, "model.overrides.use_cache=false")
    assert effective(scenario)["use_cache"] is True
    assert "scenario.generate_kwargs.use_cache=false" in said(scenario, "option_ignored")


def test_experts_that_stay_unquantized_are_named(start, llama, tmp_path):
    config = transformers.MixtralConfig(**models.SIZES, num_key_value_heads=4)
    transformers.MixtralForCausalLM(config).save_pretrained(tmp_path)
    scenario = start(tmp_path, FORWARD, NF4)
    found = effective(scenario)
    assert found["quantized_share"] == pytest.approx(2 * 4 * 64 * 64 / found["parameters"], abs=1e-4)
    assert "Only 7% of the weights" in (message := said(scenario, "little_quantized")) and "MixtralExperts" in message
    dense = start(llama, NF4)
    assert effective(dense)["quantized_share"] == pytest.approx(0.712, abs=1e-3) and not dense.session.warnings


def saved_in_nf4(llama, folder):
    config = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    transformers.LlamaForCausalLM.from_pretrained(llama, quantization_config=config).save_pretrained(folder)


def saved_by_torchao(llama, folder):
    config = transformers.TorchAoConfig(pytest.importorskip("torchao.quantization").Int8WeightOnlyConfig())
    transformers.LlamaForCausalLM.from_pretrained(llama, quantization_config=config).save_pretrained(folder)


def with_an_adapter(llama, folder):
    shutil.copytree(llama, folder)
    peft.get_peft_model(transformers.LlamaForCausalLM.from_pretrained(llama), peft.LoraConfig()).save_pretrained(folder)


IMPORTS_IN_LOAD = """
import sys
from steadybench.cli.main import main
from steadybench.engines.pytorch.engine import PyTorchEngine

def load(self, own=PyTorchEngine.load):
    before = set(sys.modules)
    own(self)
    print("imported:", sorted(set(sys.modules) - before), file=sys.__stdout__)

PyTorchEngine.load = load
sys.exit(main(sys.argv[1:]))
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("save", "options"),
    [(saved_in_nf4, []), (saved_by_torchao, []), (with_an_adapter, []), (shutil.copytree, ["backend.peft_type=LORA"])],
)
def test_nothing_is_imported_inside_the_load_clock(llama, tmp_path, save, options):
    save(llama, tmp_path / "model")
    words = ["backend.model=model", "launcher=inline", "scenario.efficiency=false", FORWARD, *options, *QUICK]
    done = subprocess.run([sys.executable, "-c", IMPORTS_IN_LOAD, *words], capture_output=True, text=True, cwd=tmp_path)
    assert done.returncode == 0 and "imported: []" in done.stdout, done.stdout + done.stderr


@pytest.fixture
def silent_hub(monkeypatch):
    with MockHub() as server:
        server.faults = {"": 429}
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", server.url)
        template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr("huggingface_hub.constants.HUGGINGFACE_CO_URL_TEMPLATE", template)
        yield server
        server.shutdown()


@pytest.fixture
def norm_kernel(tmp_path, monkeypatch, silent_hub):
    """transformers maps kernels only to accelerators. This maps RMSNorm on the CPU to one that gives zeros."""
    kernels = pytest.importorskip("kernels")
    build = tmp_path / "kernel/build/torch-cpu"
    build.mkdir(parents=True)
    facts = {"name": "zero", "id": f"_zero_{tmp_path.name}", "version": 1, "license": "MIT", "python-depends": []}
    (build / "metadata.json").write_text(json.dumps(facts | {"backend": {"type": "cpu"}}))
    (build / "__init__.py").write_text("from . import layers\n")
    (build / "layers.py").write_text(
        "import torch\nclass Zero(torch.nn.Module):\n"
        "    def forward(self, hidden_states):\n        return hidden_states * 0\n"
    )
    mapping = {"RMSNorm": {"cpu": kernels.LayerRepository("acme/zero", layer_name="Zero", version=1)}}
    monkeypatch.setattr(hub_kernels, "_KERNEL_MAPPING_CACHE", mapping)
    monkeypatch.setattr("kernels._internals.importer._loaded_kernels", {})
    monkeypatch.setattr("kernels._internals.layer.layer._CACHED_LAYER", {})
    monkeypatch.setenv("LOCAL_KERNELS", f"acme/zero={tmp_path / 'kernel'}")
    with kernels.use_kernel_mapping({}, inherit_mapping=False):
        yield


def test_hub_kernels_run_only_when_asked_and_are_named(start, llama, norm_kernel, silent_hub):
    plain = start(llama, FORWARD)
    assert plain.call().logits.any() and effective(plain)["kernels"] == [] and not silent_hub.requests
    for key in ("backend.use_kernels", "backend.model_kwargs.use_kernels"):
        scenario = start(llama, FORWARD, f"{key}=true")
        assert not scenario.call().logits.any() and effective(scenario)["kernels"] == ["zero"]


def test_a_kernel_that_cannot_be_fetched_stops_the_point_before_the_load(refusal, llama, norm_kernel, monkeypatch):
    monkeypatch.delenv("LOCAL_KERNELS")
    assert "not in the cache, and the hub answered 429" in refusal(llama, "backend.use_kernels=true")


def test_asking_for_kernels_where_there_are_none_is_noted(start, llama, silent_hub):
    pytest.importorskip("kernels")
    scenario = start(llama, FORWARD, "backend.use_kernels=true")
    assert effective(scenario)["kernels"] == [] and "backend.use_kernels" in said(scenario, "not_applicable")
    with pytest.raises(Unsupported, match="differ"):
        start(llama, "backend.use_kernels=true", "backend.model_kwargs.use_kernels=false")


@pytest.mark.parametrize(("dtype", "warns"), [("float16", False), ("bfloat16", False), ("float32", True)])
def test_repacked_layers_compute_in_bfloat16_which_warns_only_if_the_user_chose_otherwise(
    start, llama, monkeypatch, dtype, warns
):
    library = bnb_internals._library
    monkeypatch.setattr(library.nn.modules, "has_avx512bf16", lambda: True)
    monkeypatch.setattr(
        library.functional, "gemv_4bit", lambda x, _, out, state: x.new_ones(*x.shape[:-1], state.shape[0])
    )
    scenario = start(llama, NF4, f"quantization.bnb_4bit_compute_dtype={dtype}")
    assert effective(scenario)["compute_dtype"] == "bfloat16"
    assert [notice["code"] for notice in scenario.session.warnings] == ["compute_dtype_differs"] * warns


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float16", "float32", "bfloat16"])
def test_on_a_cpu_with_bfloat16_units_our_defaults_raise_no_warning_and_ask_no_hub(command, llama, silent_hub, dtype):
    env = os.environ | {"PYTHONPATH": str(SUPPORT / "bf16_cpu"), "HF_ENDPOINT": silent_hub.url, "NO_PROXY": "127.0.0.1"}
    words = [
        "--config-name=llama_bnb",
        f"backend.model={llama}",
        f"backend.torch_dtype={dtype}",
        "scenario.new_tokens=2",
    ]
    run = command(*words, *QUICK, env=env)
    assert run.ok["effective"]["compute_dtype"] == "bfloat16" and run.ok["effective"]["kernels"] == []
    assert ("(71% of the weights), computed in bfloat16" in " ".join(run.out.split())) == (dtype != "bfloat16")
    assert len(run.ok["warnings"]) <= 1 and "compute_dtype_differs" not in run.out
    assert not silent_hub.requests


def test_the_private_parts_of_bitsandbytes_are_where_we_look():
    source = Path(bnb_internals._cpu.__file__).read_text()
    assert "if gemm_4bit_forward_kernel is not None:" in source and "A = A.to(torch.bfloat16)" in source
    assert f'"{bnb_internals.HUB_KERNEL}", version=1' in source and "from kernels import get_kernel" in source
    assert "and _has_avx512:" in source
    layer = bnb_internals._layers.Linear4bit(64, 32, compute_dtype=torch.float16).to("cpu")
    assert vars(layer)["support_avx512bf16_for_cpu"] == bnb_internals._cpu.has_avx512bf16()
    assert bnb_internals.account(layer)["compute_dtype"] == "float16"
    bnb_internals._library.functional._convert_weight_packed_for_cpu(layer.weight.data, layer.weight.quant_state)
    assert bnb_internals.account(layer)["compute_dtype"] == "bfloat16"

"""What the loader's options do to a model from a folder."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from support import models, zoo
from transformers import LlamaForCausalLM

from steadybench.core.errors import PointFailure, Unsupported

FORWARD = "scenario.method=forward"


@pytest.fixture
def load(live, llama):
    return lambda *options, folder=llama: live(f"backend.model={folder}", FORWARD, *options)


@pytest.fixture
def copy(llama, tmp_path):
    return shutil.copytree(llama, tmp_path / "copy")


def messages(scenario):
    return "\n".join(notice["message"] for notice in scenario.session.warnings)


def has_weights_of(scenario, folder):
    loaded = scenario.engine.base.state_dict()
    return all(torch.equal(loaded[name], saved) for name, saved in load_file(folder / "model.safetensors").items())


def test_fewer_layers(load):
    scenario = load("model.overrides.num_hidden_layers=1")
    assert len(scenario.engine.base.model.layers) == 1 and "random" not in messages(scenario)


def test_more_layers_are_random_and_say_so(load):
    assert "such as model.layers.2" in messages(load("model.overrides.num_hidden_layers=3"))


def test_a_missing_tensor_that_inference_never_reads_is_no_cause_for_a_warning(load, tmp_path):
    path = zoo.save(tmp_path, "Wav2Vec2ForCTC") / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    del tensors["wav2vec2.masked_spec_embed"]
    save_file(tensors, path)
    assert "random" not in messages(load(folder=tmp_path))


def test_an_override_reaches_a_part_of_the_config_and_its_layer_types(live, tmp_path):
    zoo.save(tmp_path, "Gemma3ForConditionalGeneration")
    options = ("model.overrides.text_config.num_hidden_layers=2", "scenario.new_tokens=2")
    assert len(live(f"backend.model={tmp_path}", *options).engine.base.model.language_model.layers) == 2


def test_an_override_by_the_models_own_name_for_a_key(live, tmp_path):
    zoo.save(tmp_path, "GPT2LMHeadModel", n_layer=3)
    for key in ("n_layer", "num_hidden_layers"):
        assert (
            len(live(f"backend.model={tmp_path}", FORWARD, f"model.overrides.{key}=2").engine.base.transformer.h) == 2
        )


@pytest.mark.parametrize("key", ["model.overrides", "backend.model_kwargs"])
def test_rope_theta_reaches_the_rotary_table(load, key):
    frequencies = load(f"{key}.rope_theta=256").engine.base.model.rotary_emb.inv_freq
    assert frequencies[1].item() == pytest.approx(256 ** (-2 / 16))


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("model.overrides.num_hiden_layers=1", "Did you mean num_hidden_layers"),
        ("model.overrides.to_dict=1", "to_dict is not in this model's config"),
        ("model.overrides.dtype=float16", "Use backend.torch_dtype"),
        ("model.overrides.num_hidden_layers=many", "num_hidden_layers=many is not valid"),
        ("model.overrides.num_attention_heads=5", "model.overrides .*not a multiple"),
        ("backend.model_kwargs.colour=red", "model_kwargs.colour is known neither"),
        ("backend.model_kwargs.dtype=float16", "Use backend.torch_dtype"),
        ("backend.model_type=bert", "the model is a llama"),
        ("backend.version=1.0", "is installed"),
    ],
)
def test_refusals(load, option, message):
    with pytest.raises(Unsupported, match=message):
        load(option)


def test_the_right_type_and_version_pass(load):
    version = torch.__version__.partition("+")[0]
    resolved = load("backend.model_type=llama", f"backend.version={version}").finish()["resolved"]
    assert resolved["model_type"] == "llama" and resolved["version"].startswith(version)


def test_another_shape_needs_leave_to_be_random(load):
    wider = "model.overrides.intermediate_size=256"
    with pytest.raises(PointFailure, match="ignore_mismatched_sizes=true"):
        load(wider)
    scenario = load(wider, "backend.model_kwargs.ignore_mismatched_sizes=true")
    assert scenario.engine.base.model.layers[0].mlp.up_proj.out_features == 256 and "random" in messages(scenario)


def test_a_config_key_in_model_kwargs_takes_effect(load):
    assert load("backend.model_kwargs.use_cache=false").engine.base.config.use_cache is False


def test_a_revision_of_a_folder_is_noted(load):
    assert "model.revision does not apply" in messages(load("model.revision=v2"))


def test_subfolder(load, copy):
    models.save_llama(copy / "inner", num_hidden_layers=1)
    assert len(load("backend.model_kwargs.subfolder=inner", folder=copy).engine.base.model.layers) == 1
    with pytest.raises(PointFailure, match=r"no config\.json in the subfolder other"):
        load("backend.model_kwargs.subfolder=other", folder=copy)


@pytest.mark.parametrize("variant", [None, "small"])
@pytest.mark.parametrize("shard", ["1GB", "100KB"])
def test_shards_and_variants(load, llama, tmp_path, variant, shard):
    LlamaForCausalLM.from_pretrained(llama).save_pretrained(tmp_path, variant=variant, max_shard_size=shard)
    options = [f"backend.model_kwargs.variant={variant}"] if variant else []
    assert has_weights_of(load(*options, folder=tmp_path), llama)
    next(tmp_path.glob("*.safetensors")).unlink()
    with pytest.raises(PointFailure, match=r"weights of .* were not found"):
        load(*options, folder=tmp_path)


def test_a_bin_checkpoint(load, llama, copy):
    torch.save(load_file(copy / "model.safetensors"), copy / "pytorch_model.bin")
    (copy / "model.safetensors").unlink()
    assert has_weights_of(load(folder=copy), llama)
    with pytest.raises(PointFailure, match="were not found"):
        load("backend.model_kwargs.use_safetensors=true", folder=copy)


@pytest.mark.parametrize(
    ("filename", "content", "message"),
    [
        ("config.json", "{", "config.json is not valid JSON"),
        ("config.json", '{"model_type": "novel"}', "model_type novel, which transformers .* does not know"),
        ("model.safetensors", "cut short", "damaged or incomplete"),
    ],
)
def test_a_damaged_file_is_named(load, copy, filename, content, message):
    (copy / filename).write_text(content)
    with pytest.raises((PointFailure, Unsupported), match=message):
        load(folder=copy)


def test_remote_code_runs_only_when_asked(load, tmp_path):
    folder, trace = models.save_known(tmp_path / "remote"), tmp_path / "ran"
    with (folder / "known_model.py").open("a") as code:
        code.write(f"\nopen({str(trace)!r}, 'w').close()\n")
    with pytest.raises(Unsupported, match="trust_remote_code=true"):
        load(folder=folder)
    assert not trace.exists()
    load("backend.model_kwargs.trust_remote_code=true", folder=folder)
    assert trace.exists()


def test_a_package_that_the_model_needs_is_named(load, tmp_path):
    folder = models.save_known(tmp_path / "needy")
    with (folder / "known_model.py").open("a") as code:
        code.write("\nimport absent_kernels\n")
    with pytest.raises(Unsupported, match="pip install absent_kernels"):
        load("backend.model_kwargs.trust_remote_code=true", folder=folder)


def test_the_fingerprint_follows_the_files(load, copy):
    before = load(folder=copy).engine.source.fingerprint()
    assert load(folder=copy).engine.source.fingerprint() == before
    models.save_llama(copy, num_hidden_layers=1)
    assert load(folder=copy).engine.source.fingerprint() != before

"""`backend.no_weights`: the model that the checkpoint would give, but for the values of its weights."""

import weakref

import pytest
import torch
import transformers
from support import zoo
from support.shapes import build, logits, odd_activations
from support.started import SHORT, effective, said

from steadybench.core.errors import Unsupported
from steadybench.hf.models import census
from steadybench.hf.models.weights import Noise, Undrawn

RANDOM = "backend.no_weights=true"
BRIEF = ("scenario.new_tokens=2", "scenario.memory=false")
slow = pytest.mark.slow


def config_alone(folder, class_name, **settings):
    getattr(transformers, class_name).config_class(architectures=[class_name], **settings).save_pretrained(folder)
    return f"backend.model={folder}"


def layout(model):
    """Each tensor's shape and dtype, and the first name of the memory that it uses."""
    first = {}
    tensors = [*model.named_parameters(remove_duplicate=False), *model.named_buffers()]
    return {name: (t.shape, t.dtype, first.setdefault(t.data_ptr(), name)) for name, t in tensors}


@pytest.mark.parametrize(
    "class_name",
    [
        "BertForMaskedLM",
        "T5ForConditionalGeneration",
        "ResNetForImageClassification",
        "WhisperForConditionalGeneration",
        *(
            pytest.param(name, marks=slow)
            for name in ("GPT2LMHeadModel", "Wav2Vec2ForCTC", "DetrForObjectDetection", "LlavaForConditionalGeneration")
        ),
    ],
)
def test_each_kind_of_model_is_the_real_one_with_other_values(live, tmp_path, class_name):
    chosen = (f"backend.model={zoo.save(tmp_path, class_name)}", *BRIEF)
    real = live(*chosen).engine.model
    (tmp_path / "model.safetensors").unlink()
    scenario = live(*chosen, RANDOM)
    model = scenario.engine.model
    assert layout(model) == layout(real)
    assert census.weight_bytes(model) == census.weight_bytes(real)
    assert all(map(torch.equal, model.buffers(), real.buffers()))
    assert not real.can_generate() or model.generation_config == real.generation_config
    assert all(weight.any() for weight in model.parameters())
    assert not odd_activations(model, scenario.call)
    assert effective(scenario)["random_weights"] and not said(scenario, "random_routing")


@pytest.mark.parametrize("named", [True, False])
def test_the_default_dtype_is_the_checkpoints(tmp_path, named):
    build("model=llama_tiny", "model.tie_word_embeddings=true", dtype=torch.bfloat16).save_pretrained(tmp_path)
    if not named:
        zoo.edit_json(tmp_path / "config.json", dtype=None)
    real, model = build(f"backend.model={tmp_path}"), build(f"backend.model={tmp_path}", RANDOM)
    assert model.dtype == torch.bfloat16 and layout(model) == layout(real)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert not torch.equal(logits(model), logits(real))


@slow
@pytest.mark.parametrize(
    ("class_name", "settings"),
    [
        ("LlamaForCausalLM", zoo.LLM | {"num_hidden_layers": 80, "hidden_size": 128}),
        ("ResNetForImageClassification", {"embedding_size": 16, "hidden_sizes": [32, 32], "depths": [8, 40]}),
        ("MobileNetV1ForImageClassification", {"depth_multiplier": 0.25, "image_size": 32}),
        ("ConvNextForImageClassification", {"hidden_sizes": [8] * 4, "depths": [1] * 4, "image_size": 32}),
    ],
)
def test_activations_neither_fade_nor_overflow_in_float16(live, tmp_path, class_name, settings):
    scenario = live(config_alone(tmp_path, class_name, **settings), RANDOM, "backend.torch_dtype=float16", *BRIEF)
    assert not odd_activations(scenario.engine.model, scenario.call)


def test_a_large_tensor_has_memory_of_its_own_and_no_two_rows_alike():
    noise, shape = Noise(0), torch.Size((2500, 1024))
    one, other = (noise.tensor(name, shape, 0.5, torch.float32) for name in "ab")
    assert one.untyped_storage().nbytes() == one.numel() * 4 and one.is_contiguous()
    assert len(torch.cat([one, other])[:, :4].unique(dim=0)) == 5000
    assert one.std(dim=1).sub(0.5).abs().max() < 0.06
    shard = Undrawn(noise, "a", shape, 0.5, torch.float32)[:1250, :]
    assert torch.equal(shard, one[:1250]) and shard.untyped_storage().nbytes() == shard.nbytes


@pytest.mark.parametrize("choice", ["bnb_nf4", "bnb_8bit"])
def test_quantizing_holds_one_full_matrix_at_a_time(live, llama, monkeypatch, choice):
    chosen = (f"backend.model={llama}", f"quantization={choice}", *SHORT)
    real = live(*chosen).engine.weight_bytes()
    storages, most, plain = [], [0], Noise.tensor

    def tensor(self, name, *rest):
        made = plain(self, name, *rest)
        if name.endswith("proj.weight"):
            storages.append(weakref.ref(made.untyped_storage()))
            most[0] = max(most[0], sum(storage() is not None for storage in storages))
        return made

    monkeypatch.setattr(Noise, "tensor", tensor)
    scenario = live(*chosen, RANDOM)
    assert len(storages) == 14 and 1 <= most[0] <= 2
    assert scenario.engine.weight_bytes() == real
    assert bool(said(scenario, "random_outliers")) == (choice == "bnb_8bit")


@pytest.mark.slow
def test_a_checkpoint_that_is_stored_quantized(live, tmp_path):
    stored = {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
    found = effective(live(config_alone(tmp_path, "LlamaForCausalLM", **zoo.LLM, quantization_config=stored), RANDOM))
    assert (found["quantization"], found["quantized_modules"]) == ("nf4", 7)
    zoo.edit_json(tmp_path / "config.json", quantization_config={"quant_method": "gptq", "bits": 4})
    with pytest.raises(Unsupported, match="stored quantized with gptq"):
        live(f"backend.model={tmp_path}", RANDOM)


def test_a_mixture_of_experts_is_warned_of(live, tmp_path):
    scenario = live(config_alone(tmp_path, "MixtralForCausalLM", **zoo.LLM), RANDOM, *SHORT)
    assert "mixture of experts" in said(scenario, "random_routing")


def test_overrides_may_change_the_shapes(llama):
    assert build(f"backend.model={llama}", RANDOM, "model.overrides.vocab_size=300").lm_head.weight.shape == (300, 64)


@slow
def test_remote_code_and_offloading(live, known, llama):
    assert effective(live(*known, RANDOM, *SHORT))["model_class"] == "KnownForCausalLM"
    chosen = (f"backend.model={llama}", RANDOM, *SHORT)
    expected = live(*chosen).call()
    scenario = live(*chosen, "backend.device_map={model:cpu,lm_head:disk}")
    assert torch.equal(scenario.call(), expected) and effective(scenario)["offloaded_parameters"] == 256 * 64

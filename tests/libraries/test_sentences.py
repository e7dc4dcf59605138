"""sentence-transformers models, held against `SentenceTransformer.encode`."""

import json
import shutil

import numpy as np
import peft
import pytest
import torch
import transformers
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from support import readers

from steadybench.core.errors import PointFailure, Unsupported
from steadybench.hf.libraries import sentences

TEXTS = readers.sentences(7, longest=30)
LIBRARY, ONNX = "backend.library=sentence-transformers", "backend=onnxruntime"
ONCE = {"warmup_runs": 0, "iterations": 1, "duration": 0, "memory": False, "efficiency": False}


def save(folder, encoder, mode="mean", include_prompt=True, **settings):
    torch.manual_seed(0)
    pooling = modules.Pooling(64, mode, include_prompt)
    dense = modules.Dense(pooling.get_embedding_dimension(), 24)
    parts = [modules.Transformer(str(encoder), max_seq_length=20), pooling, dense, modules.Normalize()]
    SentenceTransformer(modules=parts, device="cpu", **settings).save(str(folder), create_model_card=False)
    return folder


def rewrite(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return readers.save(tmp_path_factory.mktemp("models") / "encoder", "BertModel")


@pytest.fixture(scope="module")
def pooled(tmp_path_factory, encoder):
    return save(tmp_path_factory.mktemp("models") / "pooled", encoder)


@pytest.fixture
def copy(pooled, tmp_path):
    return shutil.copytree(pooled, tmp_path / "copy")


@pytest.fixture
def texts(tmp_path):
    (tmp_path / "texts.txt").write_text("\n".join(TEXTS))
    return tmp_path / "texts.txt"


@pytest.fixture
def embed(live, texts):
    """What the timed calls of one pass return."""

    def run(model, *overrides):
        keys = (f"backend.model={model}", f"scenario.inputs={texts}", "scenario.input_shapes.batch_size=3")
        engine, found = live(*keys, *overrides).engine, []
        for batch in engine.workload.batches:
            engine.workload.inputs = batch.inputs
            output = engine.forward()()
            found.append(output["sentence_embedding"].float() if isinstance(output, dict) else output[0])
        return np.concatenate(found)

    return run


def encoded(model):
    return SentenceTransformer(str(model), device="cpu").encode(TEXTS)


@pytest.mark.parametrize("backend", ["backend=pytorch", ONNX])
def test_the_embeddings_are_the_librarys(pooled, embed, backend):
    np.testing.assert_allclose(embed(pooled, backend), encoded(pooled), atol=1e-5)


@pytest.mark.parametrize("backend", ["backend=pytorch", pytest.param(ONNX, marks=pytest.mark.slow)])
def test_every_pooling_with_a_prompt_left_out_and_fewer_dimensions(encoder, embed, tmp_path, backend):
    settings = {"prompts": {"query": "good film "}, "default_prompt_name": "query", "truncate_dim": 10}
    folder = save(tmp_path / "all", encoder, modules.Pooling.POOLING_MODES, include_prompt=False, **settings)
    expected = encoded(folder)
    assert expected.shape == (len(TEXTS), 10)
    np.testing.assert_allclose(embed(folder, backend), expected, atol=1e-5)


def test_an_older_save(copy, embed, live):
    """As most of those on the hub: switches for the pooling, no folder for Normalize, and pickled weights."""
    switches = {"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}
    (copy / "1_Pooling/config.json").write_text(json.dumps({"word_embedding_dimension": 64, **switches}))
    (copy / "sentence_bert_config.json").write_text(json.dumps({"max_seq_length": 9, "do_lower_case": False}))
    (copy / "config_sentence_transformers.json").unlink()
    shutil.rmtree(copy / "3_Normalize")
    torch.save(modules.Dense.load(str(copy / "2_Dense")).state_dict(), copy / "2_Dense/pytorch_model.bin")
    (copy / "2_Dense/model.safetensors").unlink()
    listed = json.loads((copy / "modules.json").read_text())
    older = [it | {"type": f"sentence_transformers.models.{it['type'].rpartition('.')[2]}"} for it in listed]
    (copy / "modules.json").write_text(json.dumps(older))
    np.testing.assert_allclose(embed(copy), encoded(copy), atol=1e-5)
    effective = live(f"backend.model={copy}", LIBRARY, "scenario.memory=false").finish()["effective"]
    assert effective["modules"] == ["cls pooling", "dense", "normalize"]


@pytest.mark.slow
def test_an_encoder_decoder_runs_its_encoder(encoder, embed, tmp_path):
    config = transformers.T5Config(vocab_size=256, d_model=64, d_kv=8, d_ff=32, num_layers=1, num_heads=2)
    whole = shutil.copytree(encoder, tmp_path / "t5")
    transformers.T5ForConditionalGeneration(config).save_pretrained(whole)
    folder = save(tmp_path / "pooled", whole)
    np.testing.assert_allclose(embed(folder), encoded(folder), atol=1e-5)


@pytest.mark.slow
def test_an_adapter_saved_with_its_modules(encoder, embed, tmp_path):
    model = SentenceTransformer(modules=[modules.Transformer(str(encoder)), modules.Pooling(64, "max")], device="cpu")
    model.add_adapter(peft.LoraConfig(task_type="FEATURE_EXTRACTION", init_lora_weights=False))
    model.save(str(tmp_path / "tuned"), create_model_card=False)
    for merging in ("backend.merge_adapter=false", "backend.merge_adapter=true"):
        np.testing.assert_allclose(embed(tmp_path / "tuned", merging), model.encode(TEXTS), atol=1e-3)


def test_random_inputs_keep_the_bare_encoder_unless_the_library_is_named(pooled, live, texts):
    def ran(*overrides):
        scenario = live(f"backend.model={pooled}", "scenario.memory=false", *overrides)
        record = scenario.finish()
        return next(iter(scenario.call())), record["resolved"]["library"], record["environment"]["model_files"]

    bare = ran()
    assert bare[:2] == ("last_hidden_state", "transformers")
    assert ran("backend.task=sentence-similarity") == bare
    assert ran(f"scenario.inputs={texts}", "backend.library=transformers") == bare
    named = ran(LIBRARY)
    assert named[:2] == ("sentence_embedding", "sentence-transformers") and named[2] != bare[2]


def test_the_cosine_is_that_of_the_embeddings(pooled, embed, texts):
    scenario = ONCE | {"inputs": str(texts), "drift": True}
    result = readers.run(pooled, scenario, backend={"torch_dtype": "bfloat16"})
    ours = embed(pooled, "backend.torch_dtype=bfloat16", "scenario.input_shapes.batch_size=1")
    cosine = torch.cosine_similarity(torch.tensor(ours).double(), torch.tensor(encoded(pooled)).double()).mean().item()
    assert 1e-6 < 1 - cosine == pytest.approx(1 - result.value("quality.cosine"), rel=0.01)
    assert result.effective["inputs"]["limit"] == 20


@pytest.mark.parametrize(
    "overrides",
    [
        pytest.param(["quantization=bnb_8bit"], marks=pytest.mark.slow),
        pytest.param([ONNX, "quantization=onnx_dynamic"], marks=pytest.mark.slow),
        ["backend.to_bettertransformer=true", "backend.torch_dtype=float16"],
        pytest.param(
            ["backend.torch_compile=true", "backend.torch_compile_config.backend=eager"], marks=pytest.mark.slow
        ),
    ],
    ids=" ".join,
)
def test_an_option_keeps_the_pooling(pooled, embed, overrides):
    ours, theirs = embed(pooled, *overrides), encoded(pooled)
    assert (ours * theirs).sum(axis=1).min() > 0.9
    assert np.allclose(ours, theirs, atol=1e-5) == ("backend.torch_compile=true" in overrides)


def test_what_would_give_other_embeddings_is_refused(copy, encoder, live, texts, monkeypatch):
    def refused(words, *overrides, model=copy, error=Unsupported):
        with pytest.raises(error, match=words):
            live(f"backend.model={model}", LIBRARY, *overrides)

    refused(r"has no modules\.json", model=encoder)
    refused("gives embeddings", "backend.task=fill-mask")
    refused("cannot make the Dense module", "backend.no_weights=true")
    refused("ready file", ONNX, f"backend.onnx_file={texts}")
    with monkeypatch.context() as patch:
        patch.setattr(sentences, "find_spec", lambda name: None)
        refused("pip install sentence-transformers.*backend.library=transformers")
    (copy / "2_Dense/model.safetensors").write_bytes(b"cut short")
    refused("2_Dense .* could not be loaded", error=PointFailure)
    (copy / "2_Dense/model.safetensors").unlink()
    refused("weights in 2_Dense", error=PointFailure)
    rewrite(copy / "sentence_bert_config.json", processing_kwargs={"text": {"max_length": 4}})
    refused("sets processing_kwargs")
    listed = json.loads((copy / "modules.json").read_text())
    (copy / "modules.json").write_text(json.dumps([*listed, {"type": "own_code.Pooling", "path": "4"}]))
    refused(r"has the module own_code\.Pooling")
    (copy / "modules.json").write_text("[")
    refused("no list of modules", error=PointFailure)


def test_a_cross_encoder_is_left_to_transformers(copy, live, texts):
    rewrite(copy / "config_sentence_transformers.json", model_type="CrossEncoder")
    assert "last_hidden_state" in live(f"backend.model={copy}", f"scenario.inputs={texts}").call()


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["backend=pytorch", ONNX])
def test_minilm(embed, backend):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    np.testing.assert_allclose(embed(name, backend), encoded(name), atol=1e-5)

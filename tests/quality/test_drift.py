import pytest
import torch
import transformers
from support import readers
from support.commands import QUICK
from support.readers import said

from steadybench.analysis.quality_difference import paired
from steadybench.analysis.rows import Row
from steadybench.core.errors import Unsupported
from steadybench.engines.pytorch.engine import PyTorchEngine
from steadybench.hf.scores import drift
from steadybench.views import sweep
from steadybench.views.document import Table

TEXTS = readers.sentences(5)


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    path = tmp_path_factory.mktemp("drift") / "passages.txt"
    path.write_text("\n".join(TEXTS))
    return str(path)


def measure(model, data, dtype="float32", **backend):
    scenario = {"drift": True, "drift_data": data, "memory": False, "efficiency": False}
    timing = {"iterations": 1, "duration": 0, "warmup_runs": 0, "new_tokens": 1}
    return readers.run(model, scenario | timing, backend={"torch_dtype": dtype, **backend})


def test_drift_is_what_the_two_models_give_when_called_directly(causal, text, monkeypatch):
    made, make = [], drift.make_reference
    monkeypatch.setattr(drift, "make_reference", lambda *a, **k: made.append(make(*a, **k)))
    plain, half = measure(causal, text), measure(causal, text, "bfloat16")
    assert len(made) == 1
    assert (plain.value("quality.agreement"), plain.value("quality.kl")) == (1, 0)

    model, tokenizer = readers.load(causal)
    each = [tokenizer(line, return_tensors="pt")["input_ids"] for line in TEXTS]
    models = model, transformers.LlamaForCausalLM.from_pretrained(causal, dtype=torch.bfloat16)
    p, q = (torch.cat([m(ids).logits[0] for ids in each]).double().log_softmax(-1) for m in models)
    kl = torch.nn.functional.kl_div(q, p, log_target=True, reduction="batchmean").item()
    assert half.value("quality.kl") == pytest.approx(kl, rel=1e-3) and kl > 1e-4
    assert half.value("quality.agreement") == pytest.approx((p.argmax(-1) == q.argmax(-1)).double().mean().item())
    assert paired(plain, half, "quality.kl").low > 0

    table = next(block for block in sweep.describe([Row.of(plain), Row.of(half)]) if isinstance(block, Table))
    cells = [dict(zip(table.headers, row, strict=True)) for row in table.rows]
    assert cells[0]["agreement"] == "100.00%" and float(cells[1]["KL"]) == pytest.approx(kl, rel=0.01)


def test_a_large_vocabulary_is_kept_small_and_its_divergence_is_a_close_lower_bound():
    torch.manual_seed(0)
    reference = -1.3 * torch.arange(1, 30_001).log().expand(20, -1)  # word frequencies fall off about so
    other = reference + 0.3 * torch.randn_like(reference)
    kept = drift.summary(reference, True)
    exact = torch.nn.functional.kl_div(
        other.log_softmax(-1), reference.log_softmax(-1), log_target=True, reduction="sum"
    )
    assert 0.9 * exact < drift.compare(kept, other)["kl"] <= exact
    assert sum(array.nbytes for array in kept.values()) < reference.numpy().nbytes / 10


def test_changed_weights_get_a_new_reference(tmp_path, text):
    for scale in (0.3, 0.1):
        model = readers.save(tmp_path, "BertForSequenceClassification", initializer_range=scale)
        assert measure(model, text).value("quality.kl") == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "changes", "metric"),
    [
        ("BertForMaskedLM", {}, "kl"),
        ("BertForTokenClassification", {}, "kl"),
        ("BertForQuestionAnswering", {}, "kl"),
        ("BertForMultipleChoice", {}, "kl"),
        ("BertForSequenceClassification", {"num_labels": 1}, "output_error"),
        ("BertModel", {}, "output_error"),
        ("T5ForConditionalGeneration", {"decoder_start_token_id": 0, "d_ff": 64, "num_decoder_layers": 2}, "kl"),
        ("ViTForImageClassification", {"image_size": 16, "patch_size": 8}, "kl"),
    ],
)
def test_every_kind_of_output_drifts_only_when_the_model_is_changed(tmp_path, text, name, changes, metric):
    model = readers.save(tmp_path, name, **changes)
    data = None if name.startswith("ViT") else text
    plain, half = measure(model, data), measure(model, data, "bfloat16")
    assert plain.value(f"quality.{metric}") < 1e-9 < half.value(f"quality.{metric}")
    assert bool(said(half, "drift_on_noise")) == (name.startswith("ViT") or "Choice" in name)


def test_outputs_that_are_not_finite_warn(causal, text, monkeypatch):
    own = PyTorchEngine.predict
    monkeypatch.setattr(PyTorchEngine, "predict", lambda *a: {"logits": own(*a)["logits"] + float("inf")})
    result = measure(causal, text)
    assert result.value("quality.kl") is None and "5 of 5" in said(result, "not_finite")


def test_drift_of_random_weights_is_refused_or_left_out(causal, text, llama):
    with pytest.raises(Unsupported, match="needs trained weights"):
        measure(causal, text, no_weights=True)
    headless = measure(causal, text, task="text-classification")
    assert "random" in headless.metrics["quality.kl"]["unavailable"]
    with pytest.raises(Unsupported, match=r"tokenizer.*backend\.processor"):
        measure(llama, text)


@pytest.mark.slow
def test_a_sweep_over_quantization_shows_quality_on_the_built_in_text(bench, causal):
    run = bench("-m", f"backend.model={causal}", "scenario.drift=true", "quantization=none,bnb_nf4", *QUICK)
    assert run.ok and "agreement" in run.out and "KL" in run.out
    plain, packed = (result["metrics"]["quality.kl"]["value"] for result in run.results)
    assert plain < 1e-9 and packed > 1e-3

"""Each task's score against the model called directly, one example at a time."""

import json
import math

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from support import readers
from support.readers import column, evaluate, said, sentences, write

from steadybench.config.dataset import DatasetConfig
from steadybench.core.errors import ConfigError, Unsupported
from steadybench.engines.pytorch.engine import PyTorchEngine
from steadybench.hf.data.examples import calibration_batches
from steadybench.hf.models.pretrained import Pretrained

TAGS = ["O", "B-PER", "I-PER", "B-LOC", "I-LOC"]


def logits(folder, *texts, **options):
    model, tokenizer = readers.load(folder)
    with torch.no_grad():
        return [model(**tokenizer(*row, return_tensors="pt", **options)).logits[0] for row in zip(*texts, strict=True)]


def test_text_classification(classifier, reviews, tmp_path):
    expected = [int(row.argmax()) for row in logits(classifier, [row["text"] for row in reviews])]
    assert len(set(expected)) > 1
    result = evaluate(classifier, write(tmp_path / "a.csv", reviews))
    assert column(result, "predicted") == expected and not result.warnings
    assert result.value("quality.accuracy") == np.mean([label == index % 3 for index, label in enumerate(expected)])
    assert result.metrics["quality.accuracy"]["count"] == 40

    messy = "Our reviews\r\n\r\nText;Label\r\n" + "".join(f"{r['text']};{r['label'].title()}\r\n;\r\n" for r in reviews)
    (tmp_path / "b.csv").write_bytes(messy.encode("utf-16"))
    again = evaluate(classifier, tmp_path / "b.csv", batch_size=3)
    assert again.metrics["quality.accuracy"] == result.metrics["quality.accuracy"]
    assert "Our reviews" in said(again, "rows_skipped") and again.effective["input_shapes"]["batch_size"] == 3


def test_scores_keep_the_order_in_which_they_were_asked_for(classifier, reviews, tmp_path):
    result = evaluate(classifier, write(tmp_path / "a.csv", reviews), metrics=["recall", "accuracy"])
    assert [name for name in result.metrics if name.startswith("quality.")] == ["quality.recall", "quality.accuracy"]


def test_truncation_and_a_short_slice_are_reported(classifier, tmp_path):
    rows = [{"text": "good " * length, "label": 0} for length in (3, 20, 30, 40)]
    result = evaluate(classifier, write(tmp_path / "a.jsonl", rows), max_length=16, max_eval_samples=3, stride=2)
    assert "2 of 3 texts were cut to 16 tokens" in said(result, "truncated") and "line 2" in said(result, "truncated")
    assert "FINE, GOOD" in said(result, "labels_absent") and "scenario.stride" in said(result, "not_applicable")


@pytest.mark.parametrize("name", ["BertForSequenceClassification", "LlamaForSequenceClassification"])
def test_regression_on_pairs(tmp_path, name):
    model = readers.save(tmp_path / "model", name, num_labels=1)
    first, second, labels = sentences(12), sentences(12, 1), np.linspace(0, 5, 12)
    rows = [{"sentence1": a, "sentence2": b, "score": c} for a, b, c in zip(first, second, labels, strict=True)]
    expected = torch.cat(logits(model, first, second, return_token_type_ids="Bert" in name)).numpy()
    result = evaluate(model, write(tmp_path / "a.csv", rows), metrics=["mse", "pearsonr"])
    assert result.value("quality.mse") == pytest.approx(np.mean((expected - labels) ** 2), rel=1e-4)
    assert result.value("quality.pearsonr") == pytest.approx(np.corrcoef(expected, labels)[0, 1], abs=1e-4)


def tagged_by_token(monkeypatch, tags):
    """The backend tags each token by its text alone, so that the right answer does not depend on the window."""
    ids = [TAGS.index(tags.get(token, "I-LOC" if token.startswith("##") else "O")) for token in readers.VOCABULARY]
    monkeypatch.setattr(PyTorchEngine, "predict", lambda _, inputs: {"logits": np.eye(5)[ids][inputs["input_ids"]]})


@pytest.mark.parametrize("keys", [{}, {"max_length": 9}, {"max_length": 8, "stride": 0}], ids=str)
def test_each_word_takes_its_first_pieces_tag_in_sentences_of_any_length(tmp_path, monkeypatch, keys):
    model = readers.save(tmp_path / "model", "BertForTokenClassification", TAGS)
    tagged_by_token(monkeypatch, {"z": "B-PER", "k": "I-PER", "rome": "B-LOC"})
    sentence = "Zoe I-PERSON\nKowalski I-PERSON\nmet O\nthe I-DATE\nstranger O\nin O\nRome I-loc\n. O\n"
    (tmp_path / "a.conll").write_text(f"{sentence}\n{sentence * 12}\nOslo I-LOC\n")
    result = evaluate(model, tmp_path / "a.conll", {"label_map": {"PERSON": "PER", "DATE": "O"}}, **keys)
    assert column(result, "right") == column(result, "predicted") == [2, 24, 0]
    assert result.value("quality.recall") == 26 / 27 and result.value("quality.accuracy") == 104 / 105


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"tokens": ["a", "b"], "ner_tags": [0]}, "row 1 has 2 words and 1 tags"),
        ({"tokens": ["a"], "ner_tags": ["B-DATE"]}, "tag 'B-DATE'.*label_map"),
        ({"tokens": ["a"], "ner_tags": [5]}, "tag '5'"),
    ],
)
def test_wrong_tags_are_refused(tmp_path, no_weights_load, row, message):
    model = readers.save(tmp_path / "model", "BertForTokenClassification", TAGS)
    with pytest.raises(Unsupported, match=message):
        evaluate(model, write(tmp_path / "a.jsonl", [row]))


def test_an_answer_is_found_in_any_window_and_never_in_the_question(tmp_path, monkeypatch):
    def predict(_, inputs):
        start, end = (10.0 * (inputs["input_ids"] == readers.VOCABULARY.index(word)) for word in ("very", "rome"))
        start[:, 0] = end[:, 0] = 1
        return {"start_logits": start, "end_logits": end}

    model = readers.save(tmp_path / "model", "BertForQuestionAnswering")
    monkeypatch.setattr(PyTorchEngine, "predict", predict)
    cases = [("film " * gap + "Very good ROME" + " plot" * 9, ["very good Rome."]) for gap in (0, 14, 15, 16, 300)]
    cases += [("very dull rome", ["fine", "the dull rome"])]
    paragraphs = [
        {"context": context, "qas": [{"question": "very rome", "answers": [{"text": text} for text in answers]}]}
        for context, answers in cases
    ]
    (tmp_path / "a.json").write_text(json.dumps({"data": [{"paragraphs": paragraphs}]}))
    result = evaluate(model, tmp_path / "a.json", max_length=24)
    assert column(result, "exact") == [1, 1, 1, 1, 1, 0] and result.value("quality.f1") == pytest.approx(5.8 / 6)

    unanswered = write(tmp_path / "b.jsonl", [{"question": "a " * 50, "context": "plot", "answers": {"text": []}}] * 2)
    with pytest.raises(Unsupported, match=r"line 1.*no answer.*squad_v2"):
        evaluate(model, unanswered)
    result = evaluate(model, unanswered, metrics=["squad_v2"], max_length=24)
    assert result.value("quality.exact_match") == 1 and "2 questions were cut to 8" in said(result, "truncated")


def test_perplexity_is_the_models_own_loss_with_each_token_counted_once(causal, tmp_path):
    texts = sentences(6, longest=30)
    (tmp_path / "a.txt").write_text("\n\n".join(texts))
    model, tokenizer = readers.load(causal)
    each = [tokenizer(text, return_tensors="pt")["input_ids"] for text in texts]
    counts = [ids.shape[1] - 1 for ids in each]
    loss = np.average([model(ids, labels=ids).loss.item() for ids in each], weights=counts)
    result = evaluate(causal, tmp_path / "a.txt", batch_size=4)
    assert result.value("quality.perplexity") == pytest.approx(math.exp(loss), rel=1e-4)
    assert "5 of 11 rows are blank" in said(result, "rows_skipped")
    for stride in (0, 5):
        assert column(evaluate(causal, tmp_path / "a.txt", max_length=8, stride=stride), "tokens") == counts


def test_an_image_folder(tmp_path):
    sizes = {"image_size": 16, "patch_size": 8}
    folder = readers.save(tmp_path / "model", "ViTForImageClassification", ["tabby, tabby cat", "pug"], **sizes)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (folder / name).unlink()
    settings = {"image_processor_type": "ViTImageProcessor", "size": {"height": 16, "width": 16}}
    (folder / "preprocessor_config.json").write_text(json.dumps(settings))
    model, expected = transformers.ViTForImageClassification.from_pretrained(folder), []
    for index, shade in enumerate(range(0, 256, 32)):
        path = tmp_path / "data" / "val" / ("Pug", "tabby_cat")[index % 2] / f"{index}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (20 + index, 30), shade).save(path)
        expected.append(int(model(torch.full((1, 3, 16, 16), shade / 127.5 - 1)).logits.argmax()))
    result = evaluate(folder, tmp_path / "data")
    assert column(result, "predicted") == expected and len(set(expected)) == 2
    assert column(result, "label") == [1, 0] * 4
    path.write_text("not an image")
    with pytest.raises(Unsupported, match=r"7\.png is not an image"):
        evaluate(folder, tmp_path / "data")


def test_outputs_that_are_not_finite_give_a_warning_and_no_score(classifier, reviews, tmp_path, monkeypatch):
    def predict(_, inputs):
        return {"logits": np.where(inputs["input_ids"][:, 1:2] == readers.VOCABULARY.index("dull"), np.nan, [0, 1, 2])}

    monkeypatch.setattr(PyTorchEngine, "predict", predict)
    result = evaluate(classifier, write(tmp_path / "a.csv", reviews))
    broken = sum(row["text"].startswith("dull") for row in reviews)
    assert result.value("quality.accuracy") is None and f"{broken} of 40" in said(result, "not_finite")


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"metrics": ["acuracy"]}, "Did you mean accuracy"),
        ({"metrics": []}, "at least one"),
        ({"metrics": ["mse", "squad"]}, "different tasks"),
        ({"metrics": ["squad"], "backend": {"task": "ner"}}, "squad does not fit token-classification"),
        ({"metrics": ["accuracy"], "is_regression": True}, "does not fit a regression"),
        ({"backend": {"task": "fill-mask"}}, "cannot score the task fill-mask"),
        ({"backend": {"no_weights": True}}, "needs trained weights"),
        ({"dataset": {"path": None}}, "needs data"),
        ({"dataset": {"path": "data/absent.csv"}}, "was not found"),
        ({"dataset": {"ref_keys": ["a", "b"]}}, "several columns"),
        ({"dataset": {"eval_split": "train[3]"}}, "a slice such as"),
        ({"dataset": {"encoding": "ansi-1"}}, "Name a text encoding"),
    ],
    ids=str,
)
def test_refusals_that_need_no_model(tmp_path, keys, message):
    with pytest.raises(ConfigError, match=message):
        evaluate(tmp_path / "no model", tmp_path, **keys)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"metrics": ["mse"]}, "mse does not fit text-classification"),
        ({"metrics": ["top5_accuracy"]}, "always 1"),
        ({"is_regression": True}, "the model has 3 classes"),
        ({"max_length": 129}, "context of 128"),
        ({"backend": {"task": "question-answering"}}, "lacks trained weights"),
        ({"dataset": {"ref_keys": ["stars"]}}, "Valid columns: text, label"),
        ({"dataset": {"ref_keys": ["text"]}}, "line 2: the column text holds.*BAD, FINE, GOOD"),
    ],
    ids=str,
)
def test_refusals_before_the_weights_load(classifier, reviews, tmp_path, no_weights_load, keys, message):
    with pytest.raises(Unsupported, match=message):
        evaluate(classifier, write(tmp_path / "a.csv", reviews), **keys)


def test_calibration_batches_are_unpadded_and_spread_over_the_split(classifier, tmp_path):
    path = write(tmp_path / "a.csv", [{"text": "good " * length} for length in range(1, 21)])
    session = readers.session_for(classifier, {})
    source, dataset = Pretrained(session), DatasetConfig(path=str(path), calibration_split="train[:12]")

    def shapes(count):
        found = calibration_batches(source, dataset, count)
        return [batch["input_ids"].shape for batch in found]

    assert shapes(3) == [(1, 3), (1, 7), (1, 11)] and not session.warnings
    assert len(shapes(50)) == 12 and "gave 12" in session.warnings[0]["message"]


@pytest.mark.slow
def test_the_command_shows_scores_and_resumes_only_on_the_same_data(bench, classifier, reviews, tmp_path):
    path = write(tmp_path / "a.csv", reviews)
    words = (f"backend.model={classifier}", "scenario=evaluation", f"scenario.dataset.path={path}", "resume=true")
    first = bench(*words)
    result = first.ok
    assert f"{result['metrics']['quality.accuracy']['value']:.2%}" in first.out and "40 examples" in first.out
    assert bench(*words).ok["created_at"] == result["created_at"]
    write(path, reviews[:30])
    assert bench(*words).ok["metrics"]["quality.accuracy"]["count"] == 30

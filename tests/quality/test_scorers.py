"""The scorers against independent implementations, and the intervals against known truth."""

import json
import os
import random
from pathlib import Path

import numpy as np
import pytest
from scipy import stats
from sklearn import metrics
from support import readers, records

from steadybench.analysis.assemble import assemble
from steadybench.analysis.quality_difference import paired
from steadybench.config.experiment import Experiment
from steadybench.hf.scores import record, scorers
from steadybench.hf.scores.record import FORMULAS

DATA = Path(os.environ.get("STEADYBENCH_TEST_DATA", "data"))


@pytest.mark.parametrize(("kind", "classes", "average"), [("two_classes", 2, "binary"), ("classes", 30, "macro")])
def test_the_formulas_for_classes_are_scikit_learns(kind, classes, average):
    draw = np.random.default_rng(0)
    label = draw.integers(classes, size=40)
    logits = draw.normal(size=(40, classes)) + 1.5 * np.eye(classes)[label]
    predicted, place = logits.argmax(1), (logits > logits[range(40), label][:, None]).sum(1)
    averaged = metrics.precision_recall_fscore_support(label, predicted, average=average, zero_division=0)
    expected = dict(zip(("precision", "recall", "f1"), averaged, strict=False)) | {
        "accuracy": metrics.accuracy_score(label, predicted),
        "f1_macro": metrics.f1_score(label, predicted, average="macro"),
        "f1_weighted": metrics.f1_score(label, predicted, average="weighted"),
        "matthews_correlation": metrics.matthews_corrcoef(label, predicted),
        "top5_accuracy": metrics.top_k_accuracy_score(label, logits, k=5, labels=range(30)) if classes > 2 else 1,
    }
    columns = {"label": label, "predicted": predicted, "place": place}
    assert {name: formula(columns) for name, formula in FORMULAS[kind].items()} == pytest.approx(expected)


def test_the_formulas_for_values_are_scipys_and_scikit_learns():
    draw = np.random.default_rng(0)
    label = draw.integers(5, size=50).astype(float)
    pair = label, (draw.normal(size=50) - label).round(1)
    expected = {
        "mse": metrics.mean_squared_error(*pair),
        "rmse": metrics.root_mean_squared_error(*pair),
        "mae": metrics.mean_absolute_error(*pair),
        "pearsonr": stats.pearsonr(*pair).statistic,
        "spearmanr": stats.spearmanr(*pair).statistic,
    }
    columns = dict(zip(("label", "predicted"), pair, strict=True))
    assert {name: formula(columns) for name, formula in FORMULAS["values"].items()} == pytest.approx(expected)


@pytest.mark.parametrize("places", ["I", "BI", "BIES"])
def test_entities_are_seqevals(places):
    labeling, draw = pytest.importorskip("seqeval.metrics.sequence_labeling"), random.Random(0)
    names = ["O", "O", *(f"{place}-{kind}" for place in places for kind in ("per", "loc"))]
    for _ in range(500):
        tags = draw.choices(names, k=draw.randint(1, 9))
        assert scorers.entities(list(map(scorers.tag_of, tags))) == set(labeling.get_entities(tags)), tags


def squad(predictions, references):
    theirs = pytest.importorskip("torchmetrics.functional.text").squad(
        [{"id": str(index), "prediction_text": text} for index, text in enumerate(predictions)],
        [{"id": str(i), "answers": {"text": texts, "answer_start": [0]}} for i, texts in enumerate(references)],
    )
    return {name: value.item() / 100 for name, value in theirs.items()}


@pytest.mark.slow
def test_answers_are_scored_as_torchmetrics_does():
    draw, words = random.Random(0), ["The", "a", "an", "Rome", "rome,", "U.S.", "6½", "then", "well-known", "–", "x"]
    for _ in range(300):
        said, *right = (" ".join([*draw.choices(words, k=draw.randint(0, 3)), draw.choice(words[3:])]) for _ in "abc")
        ours = scorers.compare_answer(said, right)
        assert {"exact_match": ours["exact"], "f1": ours["f1"]} == pytest.approx(squad([said], [right]), abs=1e-6)


def scored(right, digest="same"):
    rows = [{"label": 1, "predicted": value, "place": 0} for value in right]
    quality = record.of(None, "two_classes", ["accuracy"], rows, 0)
    rank = records.rank([1.0], quality=quality | {"kind": "two_classes", "digest": digest, "data": "a.csv"})
    return assemble(Experiment(), [], [records.trial(rank)])


def test_a_paired_interval_is_as_wide_as_theory_says_and_far_tighter_than_each_sides():
    before = scored([1] * 700 + [0] * 300)
    after = scored([0] * 30 + [1] * 680 + [0] * 290)
    change, low, high = paired(before, after, "quality.accuracy")
    error = np.sqrt((0.04 - 0.02**2) / 1000)  # 40 examples changed
    assert change == pytest.approx(-0.02)
    assert (low, high) == pytest.approx(stats.norm.interval(0.95, change, error), abs=0.002)
    own = before.metrics["quality.accuracy"]["interval"]
    assert own == pytest.approx(stats.norm.interval(0.95, 0.7, np.sqrt(0.21 / 1000)), abs=0.004)
    assert paired(before, after, "quality.accuracy") == (change, low, high)
    assert paired(before, after, "quality.accuracy", 0.99).low < low


def test_other_examples_are_not_paired(classifier, reviews, tmp_path):
    before = readers.evaluate(classifier, readers.write(tmp_path / "a.csv", reviews))
    moved = readers.evaluate(classifier, readers.write(tmp_path / "b.jsonl", reviews))
    assert paired(before, moved, "quality.accuracy") == (0, 0, 0)
    for change in ({"text": "good"}, {"label": "GOOD"}):
        after = readers.evaluate(classifier, readers.write(tmp_path / "a.csv", [reviews[0] | change, *reviews[1:]]))
        assert after.environment["data_files"] != before.environment["data_files"]
        with pytest.raises(ValueError, match="did not score the same examples"):
            paired(before, after, "quality.accuracy")
    with pytest.raises(ValueError, match=r"baseline has no quality\.f1"):
        paired(before, moved, "quality.f1")


def labelled(name):
    if not (DATA / name).exists():
        pytest.skip(f"set STEADYBENCH_TEST_DATA to a folder that holds {name}")
    return DATA / name


@pytest.mark.slow
def test_wikigold_scores_as_the_pipeline_and_seqeval_do():
    import transformers

    seqeval, path = pytest.importorskip("seqeval.metrics"), labelled("wikigold.conll.txt")
    blocks = [block for block in path.read_text().strip().split("\n\n") if "-DOCSTART-" not in block][600:640]
    tagger = transformers.pipeline("token-classification", "dslim/bert-base-NER", ignore_labels=[], device="cpu")
    true, predicted = [], []
    for block in blocks:
        words, tags = zip(*map(str.split, block.splitlines()), strict=True)
        by_start = {token["start"]: token["entity"] for token in tagger(" ".join(words))}
        true.append(list(tags))
        predicted.append([by_start[sum(len(word) + 1 for word in words[:index])] for index in range(len(words))])
    result = readers.evaluate("dslim/bert-base-NER", path, {"eval_split": "train[600:640]"})
    for name in ("f1", "precision", "recall"):
        assert result.value(f"quality.{name}") == pytest.approx(getattr(seqeval, f"{name}_score")(true, predicted))
    assert result.value("quality.f1") > 0.5


@pytest.mark.slow
def test_xquad_scores_as_a_plain_search_and_torchmetrics_do():
    import torch
    import transformers

    name, path = "distilbert/distilbert-base-cased-distilled-squad", labelled("xquad.en.json")
    model = transformers.AutoModelForQuestionAnswering.from_pretrained(name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    paragraphs = [paragraph for article in json.loads(path.read_text())["data"] for paragraph in article["paragraphs"]]
    asked = [(question, paragraph["context"]) for paragraph in paragraphs for question in paragraph["qas"]][100:124]
    predictions = []
    for question, context in asked:
        inputs = tokenizer(question["question"], context, return_tensors="pt", return_token_type_ids=False)
        with torch.no_grad():
            starts, ends = (logits[0].tolist() for logits in model(**inputs).values())
        inside = [index for index, sequence in enumerate(inputs.sequence_ids()) if sequence == 1]
        _, first, last = max((starts[a] + ends[b], a, b) for a in inside for b in inside if 0 <= b - a < 30)
        predictions.append(context[inputs.token_to_chars(first).start : inputs.token_to_chars(last).end])
    expected = squad(predictions, [[answer["text"] for answer in question["answers"]] for question, _ in asked])
    result = readers.evaluate(name, path, {"eval_split": "train[100:124]"}, max_length=512)
    assert {key: result.value(f"quality.{key}") for key in expected} == pytest.approx(expected, abs=1e-5)
    assert expected["f1"] > 0.5

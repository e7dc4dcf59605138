"""Allowed losses, floors and ceilings: on scores that are written here, and in real gates."""

import json
import shlex
from pathlib import Path

import pytest
from support import records, task_models
from support.commands import QUICK

from steadybench.core import store
from steadybench.hf.scores import record
from steadybench.studies import match

EVALUATION = (
    "scenario=evaluation",
    f"scenario.dataset.path={task_models.EXAMPLES / 'reviews.csv'}",
    "scenario.max_eval_samples=40",
)


def judged(outcome, path):
    assert outcome.code != 2, outcome.err
    outcome.verdict = json.loads(path.read_text())
    outcome.found = [(found["metric"], found["verdict"]) for found in outcome.verdict["comparisons"]]
    return outcome


def classes(wrong, examples=1000):
    """`wrong` are the positions of the examples that it gets wrong."""
    rows = [{"label": n % 2, "predicted": (n + (n in wrong)) % 2, "place": 0} for n in range(examples)]
    return {"kind": "two_classes", **record.of(None, "two_classes", ["accuracy"], rows, 0)}


def drift(kl, examples=20):
    rows = [{"agreeing": 10, "predictions": 10, "kl": 10 * kl}] * examples
    return {"kind": "drift", **record.of(None, "drift", ["agreement", "kl"], rows, 0)}


@pytest.fixture
def compare(bench, tmp_path):
    def run(old, new, flags=""):
        for side, quality in (("old", old), ("new", new)):
            effective = records.EFFECTIVE | {"method": "evaluation"}
            rank = records.rank([1], effective=effective, quality={"digest": "d", "data": "a.csv"} | quality)
            records.save(tmp_path / side, [records.trial(rank | {"calls": []})])
        words = (tmp_path / "old", tmp_path / "new", "--json", tmp_path / "v.json", *shlex.split(flags))
        return judged(bench("compare", *words), tmp_path / "v.json")

    return run


@pytest.mark.parametrize(
    ("wrong", "allowed", "code", "verdict"),
    [
        (range(503), "2%", 0, "pass"),  # each score alone is uncertain by 3 points, and their difference is not
        (range(530), "2%", 1, "regression"),
        (range(470), "2%", 0, "improvement"),
        (range(200, 703), "2%", 3, "inconclusive"),  # the first case's score, from other mistakes
        (range(512), "2%", 1, "regression"),  # 1.2 points of 50 are 2.4%
        (range(512), "2pt", 0, "pass"),
    ],
)
def test_a_loss_is_judged_on_the_paired_interval(compare, wrong, allowed, code, verdict):
    outcome = compare(classes(range(500)), classes(wrong), f"--metric quality.accuracy={allowed}")
    (found,) = outcome.verdict["comparisons"]
    assert (outcome.code, found["verdict"], found["count"]) == (code, verdict, 1000)
    assert found["change"] == pytest.approx(found["candidate"] / found["baseline"] - 1)
    assert found["interval"][0] < found["change"] < found["interval"][1]
    assert found["allowed"] == pytest.approx(0.01 if allowed == "2%" else 0.02) == found["threshold"] * 0.5
    assert ("examples cannot tell" in outcome.out) == (verdict == "inconclusive")


def test_equal_scores_on_a_handful_of_examples_are_no_pass(compare):
    few, enough = (compare(classes([0], count), classes([0], count)) for count in (8, 100))
    assert (few.code, enough.code) == (3, 0)
    assert "8 examples cannot tell the change from the threshold. About 77 would" in few.out
    assert compare(classes([0], 77), classes([0], 77)).code == 0
    assert enough.verdict["comparisons"][0]["interval"][0] == pytest.approx(-0.032, abs=0.001)
    assert compare(classes([], 8), classes(range(8), 8)).code == 1
    assert compare(classes([0], 8), classes([0], 8), "--floor quality.accuracy=0.8").code == 0


def test_a_handful_is_too_few_for_any_kind_of_score(compare):
    assert compare(drift(0.02, 5), drift(0.02, 5), "--metric quality.kl").code == 3
    rows = [{"label": n < 5, "predicted": n < 5, "place": 0} for n in range(200)]
    rare = {"kind": "two_classes", **record.of(None, "two_classes", ["accuracy", "recall"], rows, 0)}
    assert compare(rare, rare).found == [("quality.accuracy", "pass"), ("quality.recall", "inconclusive")]


@pytest.mark.parametrize(("floor", "code"), [("0.8", 0), ("80%", 0), ("0.81", 1), ("95%", 1)])
def test_a_floor_is_held_whatever_the_baseline_scores(compare, floor, code):
    outcome = compare(classes(range(10), 100), classes(range(20), 100), f"--floor quality.accuracy={floor}")
    assert (outcome.code, len(outcome.found)) == (code, 1)
    assert "at least" in outcome.out and ("baseline misses the floor too" in outcome.out) == (floor == "95%")


def test_scores_are_judged_by_default_and_a_distance_only_against_a_ceiling(compare):
    assert compare(classes([], 100), classes(range(30), 100)).found == [("quality.accuracy", "regression")]
    plain = compare(drift(0), drift(0.02))
    assert (plain.code, plain.found) == (0, [("quality.agreement", "pass")]) and "--ceiling quality.kl" in plain.out
    assert [compare(drift(0), drift(0.02), f"--ceiling quality.kl={most}").code for most in (0.03, 0.01)] == [0, 1]
    assert "The baseline is 0" in compare(drift(0), drift(0.02), "--metric quality.kl").out
    assert [compare(drift(kl), drift(0.02), "--metric quality.kl=10%").code for kl in (0.019, 0.01)] == [0, 1]


def test_no_score_and_other_examples_never_pass(compare):
    good = classes([], 100)
    broken = good | record.unavailable(["accuracy"], 100, "its output held NaN")
    for flags in ("", "--floor quality.accuracy=0.1"):
        outcome = compare(good, broken, flags)
        assert outcome.code == 1 and "held NaN" in outcome.out
    other = compare(good, good | {"digest": "other"})
    assert other.code == 3 and "the same examples" in other.out
    absent = compare(good, good, "--floor quality.f1=0.1")
    assert absent.code == 3 and "f1 among scenario.metrics" in absent.out


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("--floor quality.acuracy=0.9", "Did you mean quality.accuracy"),
        ("--floor forward.latency=1", "is not a score"),
        ("--floor quality.accuracy=90", "0.9 or 90%"),
        ("--floor quality.accuracy", "0.9 or 90%"),
        ("--floor quality.perplexity=30", "Use --ceiling"),
        ("--metric quality.accuracy=0pt", "points above 0"),
        ("--metric forward.latency=2pt", "percentage"),
        ("--metric quality.accuracy", "needs scenario=evaluation"),
        ("--ceiling quality.kl=0.1", "needs scenario.drift=true"),
        ("--metric efficiency.mfu scenario.efficiency=false", "scenario.efficiency"),
        (f"--baseline '{' '.join(EVALUATION)}'", "on both sides"),
    ],
)
def test_a_bad_criterion_is_refused_before_anything_runs(bench, words, cause):
    outcome = bench("gate", "backend.model=some/model", "--candidate=", *shlex.split(words))
    assert (outcome.code, outcome.folder.exists()) == (2, False)
    assert cause in outcome.err


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    return task_models.save("text_classification", tmp_path_factory.mktemp("models") / "classifier")


@pytest.fixture
def gate(bench, classifier, tmp_path, monkeypatch):
    monkeypatch.setattr(match, "MOST_TURNS", 2)

    def run(candidate, *more):
        shared = (f"backend.model={classifier}", "backend.device=cpu", "--budget=0.001", "--json", tmp_path / "v.json")
        return judged(bench("gate", *shared, "--candidate", candidate, *more), tmp_path / "v.json")

    return run


@pytest.mark.slow
def test_a_gate_scores_both_sides_and_keeps_their_results(gate):
    outcome = gate(
        "scenario.batch_size=3", *EVALUATION, "--floor", "quality.accuracy=99%", "--metric=quality.accuracy=10pt"
    )
    assert (outcome.code, outcome.found) == (1, [("quality.accuracy", "pass"), ("quality.accuracy", "regression")])
    (point,) = outcome.verdict["points"]
    stored = store.read(Path(point["folder"], "candidate.json"))
    assert (point["pairs"], stored.value("quality.accuracy")) == (0, outcome.verdict["comparisons"][0]["candidate"])
    assert "scenario.batch_size" in outcome.out


@pytest.mark.slow
def test_one_gate_judges_the_quality_speed_and_size_of_a_calibrated_model(gate):
    static = "backend=onnxruntime quantization=onnx_static scenario.dataset.calibration_split=\"'train[300:]'\""
    metrics = ("quality.accuracy=90%", "forward.latency", "memory.weights")
    outcome = gate(static, *EVALUATION, *(f"--metric={metric}" for metric in metrics))
    assert not outcome.verdict["failures"], outcome.out
    verdicts = [("quality.accuracy", "pass"), ("forward.latency", "inconclusive"), ("memory.weights", "improvement")]
    assert outcome.found == verdicts and "forward calls on random inputs" in outcome.out


@pytest.mark.slow
def test_drift_is_judged_beside_the_usual_metrics(gate):
    outcome = gate("backend.torch_dtype=bfloat16", "scenario.drift=true", "--ceiling", "quality.kl=1e-9")
    found = dict(outcome.found)
    assert (outcome.code, found["quality.kl"], found["memory.weights"]) == (1, "regression", "improvement")
    assert {"quality.agreement", "forward.latency"} <= found.keys()


@pytest.mark.slow
def test_pytorch_and_onnx_runtime_do_the_same_work(gate):
    outcome = gate("backend=onnxruntime")
    assert not outcome.verdict["failures"], outcome.out
    assert not {warning["code"] for warning in outcome.verdict["warnings"]} & {"different_work", "different_outputs"}
    assert outcome.verdict["comparisons"][0]["change"] is not None


@pytest.mark.slow
def test_a_side_that_cannot_be_scored_is_named(gate):
    outcome = gate("scenario.dataset.data_keys.primary=body", *EVALUATION)
    assert (outcome.code, [failure["side"] for failure in outcome.verdict["failures"]]) == (1, ["candidate"])


@pytest.mark.slow
def test_efficiency_is_judged_only_when_it_is_named(bench, classifier, tmp_path):
    stored = bench(f"backend.model={classifier}", *QUICK)
    assert stored.ok["metrics"]["efficiency.flops"]["value"]
    assert "efficiency." not in bench("compare", stored.folder, stored.folder).out
    assert "efficiency.flops" in bench("compare", stored.folder, stored.folder, "--metric=efficiency.flops").out


@pytest.mark.slow
def test_a_gate_of_an_evaluation_says_that_it_timed_nothing(gate):
    assert "Only scores were judged" in gate("scenario.batch_size=3", *EVALUATION).out

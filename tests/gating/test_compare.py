"""`bench compare`, on results that are written here."""

import json
import uuid

import pytest
from support import records

from steadybench.core.result import Result
from steadybench.core.store import PointFolder

STEADY = [1.0, 1.01, 0.99, 1.005, 0.995]
BATCH = "scenario.input_shapes.batch_size"


@pytest.fixture
def save(tmp_path):
    def write(side, times=STEADY, peak=2**30, cpu="one", settings=None, start="forkserver", **fields):
        metrics = {
            "forward.latency": {"unit": "s", "value": times[0], "trial_values": times},
            "memory.peak": {"unit": "B", "value": peak},
            "memory.device_peak": {"unit": "B", "value": None, "unavailable": "the device is a CPU"},
        }
        result = {
            "status": "ok",
            "point": "tiny",
            "config": {"model": {"name": "pretrained"}},
            "settings": {"model.name_or_path": "tiny", **(settings or {})},
            "effective": {"method": "forward", "start_method": start},
            "environment": {"cpu": {"model": cpu}},
            "metrics": metrics,
        }
        folder = PointFolder(tmp_path / side, uuid.uuid4().hex)
        with folder.held():
            folder.save(Result(**result | fields))
        return folder.result

    return write


@pytest.fixture
def compare(bench, tmp_path):
    def run(*flags):
        outcome = bench("compare", tmp_path / "old", "--json", tmp_path / "v.json", tmp_path / "new", *flags)
        if outcome.code != 2:
            outcome.verdict = json.loads((tmp_path / "v.json").read_text())
            outcome.found = {found["metric"]: found["verdict"] for found in outcome.verdict["comparisons"]}
        return outcome

    return run


@pytest.mark.parametrize(
    ("times", "code", "verdict"),
    [
        (STEADY, 0, "pass"),
        ([1.2 * time for time in STEADY], 1, "regression"),
        ([0.8 * time for time in STEADY], 0, "improvement"),
        ([0.8, 1.4, 1.1, 0.9, 1.3], 3, "inconclusive"),
    ],
)
def test_the_spread_across_trials_decides(save, compare, times, code, verdict):
    save("old"), save("new", times)
    outcome = compare()
    assert (outcome.code, outcome.found) == (code, {"forward.latency": verdict, "memory.peak": "pass"})


@pytest.mark.parametrize(("new", "why"), [({"times": [2.0]}, "One trial"), ({"cpu": "other"}, "different machines")])
def test_memory_is_judged_where_time_cannot_be(save, compare, new, why):
    save("old"), save("new", peak=1.2 * 2**30, **new)
    outcome = compare()
    assert outcome.found == {"forward.latency": "inconclusive", "memory.peak": "regression"}
    assert why in outcome.out
    assert compare("--metric", "forward.latency").code == 3
    assert compare("--metric", "memory.peak=25%").code == 0


def test_peaks_of_workers_that_started_differently_are_not_judged(save, compare):
    save("old"), save("new", peak=2**31, start="spawn")
    assert compare().found["memory.peak"] == "inconclusive"


def test_points_pair_by_config_across_environments(save, compare):
    for batch in (1, 2):
        save("old", [batch * time for time in STEADY], settings={BATCH: batch, "launcher.python": "/old/python"})
    for batch in (3, 2, 1):
        environment = {"cpu": {"model": "one"}, "libraries": {"torch": "9.9"}}
        times = [batch * time for time in STEADY]
        save("new", times, settings={BATCH: batch, "scenario.trials": 5}, environment=environment)
    outcome = compare()
    assert (outcome.code, len(outcome.verdict["comparisons"])) == (0, 4)
    assert outcome.out.count("environment.libraries.torch") == 1
    assert "Only the candidate has this point" in outcome.out


@pytest.mark.parametrize(
    ("status", "headline"),
    [
        ("missing", "Regression: the candidate lacks 1 point,"),
        ("crashed", "Regression: the candidate failed to run,"),
        ("unsupported", "Regression: the candidate does not support 1 point,"),
        ("unreadable", "Inconclusive: the candidate has 1 point that cannot be read,"),
    ],
)
def test_a_point_that_the_candidate_lacks_never_passes(save, compare, status, headline):
    for side, value in (("old", "1"), ("old", "2"), ("new", "1")):
        save(side, settings={"launcher.env.MODE": value})
    if status == "unreadable":
        save("new", settings={"launcher.env.MODE": "2"}).write_text("{")
    elif status != "missing":
        save("new", settings={"launcher.env.MODE": "2"}, status=status, error={"message": "why"})
    outcome = compare()
    assert (outcome.code, [failure["status"] for failure in outcome.verdict["failures"]]) == (1, [status])
    assert outcome.out.startswith(headline)


@pytest.mark.parametrize(("status", "code", "verdict"), [("unsupported", 0, "pass"), ("crashed", 1, "inconclusive")])
def test_a_folder_is_no_regression_from_itself(save, compare, status, code, verdict):
    for side in ("old", "new"):
        save(side), save(side, settings={BATCH: 2}, status=status, error={"message": "It is too big."})
    outcome = compare()
    assert (outcome.code, outcome.verdict["verdict"]) == (code, verdict)
    assert (f"note: Neither side supports this point: It is too big. [{BATCH}=2]" in outcome.out) == (code == 0)


def measured(folder, trials):
    return records.save(folder, [records.trial(records.rank(calls)) for calls in trials])


def test_the_columns_are_the_stored_values_and_give_the_change(compare, tmp_path):
    old = measured(tmp_path / "old", [[0.002] * 3, [0.0065] * 20, [0.0066] * 20])
    new = measured(tmp_path / "new", [[0.0075] * 20, [0.0076] * 20, [0.009] * 3])
    (found,) = compare().verdict["comparisons"]
    for reading, figure in ((found["typical"], "value"), (found["total"], "mean")):
        stored = [result.metrics["forward.latency"][figure] for result in (old, new)]
        assert [reading["baseline"], reading["candidate"]] == stored
        assert reading["interval"][0] < reading["change"] == pytest.approx(stored[1] / stored[0] - 1)


def test_stalls_in_stored_calls_are_a_regression_of_total_time(compare, bench, tmp_path):
    measured(tmp_path / "old", [[time] * 20 for time in STEADY])
    measured(tmp_path / "new", [([time] * 9 + [3]) * 2 for time in STEADY])
    outcome = compare("--markdown", tmp_path / "v.md")
    assert (outcome.code, outcome.verdict["comparisons"][0]["moved"]) == (1, ["total"])
    assert bench("report", tmp_path / "v.json", "-o", tmp_path / "v.html").code == 0
    page = (tmp_path / "v.html").read_text()
    assert "Regression: the total forward.latency went from" in page and "some calls or tokens stall" in page
    for text in (outcome.out, (tmp_path / "v.md").read_text()):
        assert "Regression: forward.latency worse in total time" in text and "some calls or tokens stall" in text


def test_different_configs_are_explained_and_pair_only_when_told(save, compare):
    save("old"), save("new", settings={"backend.torch_dtype": "float16"})
    outcome = compare()
    assert outcome.code == 1
    assert "(default against float16)" in outcome.out and "--ignore backend.torch_dtype" in outcome.out
    assert compare("--ignore", "backend.torch_dtype").code == 0
    assert compare("--ignore", "backend.dtype").code == 2


@pytest.mark.parametrize(("metric", "code"), [("memory.device_peak", 3), ("generate.itl", 3), ("memory.peek", 2)])
def test_a_named_metric_never_passes_in_silence(save, compare, metric, code):
    save("old"), save("new")
    outcome = compare("--metric", "forward.latency", "--metric", metric)
    assert outcome.code == code
    assert metric in outcome.out + outcome.err


def test_markdown_keeps_a_users_text_as_text(save, compare, tmp_path):
    save("old"), save("new", settings={"launcher.env.NOTE": "<b>|[x](y)"})
    compare("--markdown", tmp_path / "made" / "summary.md")
    assert r"&lt;b&gt;\|\[x\](y)" in (tmp_path / "made" / "summary.md").read_text()


def test_real_results_are_compared(bench, known, compare, tmp_path):
    for side, spike in (("old", 50), ("new", 60)):
        quick = ("scenario.method=forward", "scenario.warmup_runs=1", "scenario.duration=0", "scenario.iterations=2")
        assert bench(*known, *quick, f"model.overrides.spike_mib={spike}", f"output_dir={tmp_path / side}").code == 0
    found = compare("--ignore", "model.overrides").found
    assert (found["forward.latency"], found["memory.working"]) == ("inconclusive", "regression")
    assert found["memory.weights"] == "pass"


def test_the_noise_of_all_points_and_sides_makes_one_line(save, compare):
    for side, batch, codes in (("old", 1, ["busy"]), ("new", 1, ["busy", "timing_drift"]), ("new", 2, ["unsteady"])):
        save(side, settings={BATCH: batch}, warnings=[{"code": code, "message": "Noisy."} for code in codes])
    save("old", settings={BATCH: 2})
    outcome = compare()
    (line,) = [line for line in outcome.out.splitlines() if line.startswith("warning")]
    assert "the baseline's and the candidate's times" in line
    assert sorted(line.partition("(")[2].partition(")")[0].split(", ")) == ["busy", "timing_drift", "unsteady"]
    assert [remark["code"] for remark in outcome.verdict["warnings"]].count("doubtful_times") == 3


def test_a_run_with_more_trials_replaces_the_one_that_had_too_few(save, compare):
    for side in ("old", "new"):
        save(side, [1.0], created_at="2026-01-01T00:00:00+00:00")
        save(side, settings={"scenario.trials": 5}, created_at="2026-01-02T00:00:00+00:00")
    outcome = compare()
    assert (outcome.code, len(outcome.verdict["points"])) == (0, 1)


def test_a_point_with_two_partners_is_refused_and_not_called_missing(save, compare):
    save("old")
    for dtype in ("float16", "bfloat16"):
        save("new", settings={"backend.torch_dtype": dtype})
    outcome = compare("--ignore", "backend.torch_dtype")
    assert outcome.code == 2 and "2 of the candidate's are the same point" in outcome.err


def test_a_metric_that_no_study_can_judge_is_refused(save, compare):
    save("old"), save("new")
    outcome = compare("--metric", "train.last_loss")
    assert outcome.code == 2 and "cannot be judged" in outcome.err

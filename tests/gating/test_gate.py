"""Real gates, on a model whose times, memory and faults are known."""

import json
import shlex
import shutil
from itertools import groupby
from pathlib import Path

import pytest
import torch
from support import known_model

from steadybench.analysis.verdicts import pairs
from steadybench.analysis.verdicts.criteria import Criteria
from steadybench.analysis.verdicts.pairs import Evidence
from steadybench.analysis.verdicts.verdict import SIDES
from steadybench.compose.composer import Composer
from steadybench.core.errors import PointFailure
from steadybench.launchers.process import ProcessWorker
from steadybench.studies import match
from steadybench.system import cgroup

ONE_PAIR = ("--budget", "0.001")


@pytest.fixture
def gate(bench, known, tmp_path, monkeypatch):
    monkeypatch.setattr(match, "MOST_TURNS", 4)

    def run(candidate, *more):
        outcome = bench("gate", "--candidate", candidate, *known, "--json", tmp_path / "v.json", *more)
        outcome.verdict = verdict = json.loads((tmp_path / "v.json").read_text())
        outcome.found = {found["metric"]: found for found in verdict["comparisons"]}
        outcome.warnings = {warning["code"]: warning["message"] for warning in verdict["warnings"]}
        outcome.pairs = pairs.read(Path(verdict["points"][0]["folder"]))
        return outcome

    return run


def test_a_slower_candidate_is_caught_by_workers_that_take_turns(gate, tmp_path):
    journal, summary = tmp_path / "journal", tmp_path / "summary.md"
    shared = ("model.overrides.prefill_seconds=0.002", f"model.overrides.journal={journal}", "--markdown", summary)
    outcome = gate("model.overrides.prefill_seconds=0.03", "--metric", "forward.latency", *shared)
    found = outcome.found["forward.latency"]
    assert (outcome.code, outcome.verdict["verdict"], list(outcome.found)) == (1, "regression", ["forward.latency"])
    assert 0 < found["interval"][0] < found["change"] < found["interval"][1]
    assert "Regression" in outcome.out and "| forward.latency |" in summary.read_text()
    pids = [json.loads(line)["pid"] for line in journal.read_text().splitlines()]
    assert len(set(pids)) == 2 * len(outcome.pairs) == 2 * found["count"]
    assert len(list(groupby(pids))) >= 6 * len(outcome.pairs)
    assert {pair["started_first"] for pair in outcome.pairs} == {"baseline", "candidate"}
    assert all(sorted(pair["first_in_turn"]) == ["baseline"] * 2 + ["candidate"] * 2 for pair in outcome.pairs)
    assert not outcome.pairs[0]["sides"]["baseline"]["ranks"][0]["memory"]
    assert not outcome.warnings.keys() & {"different_work", "different_outputs"}


def test_equal_sides_pass(gate):
    outcome = gate("", "--threshold", "300%", "scenario.new_tokens=2", "scenario.trials=3")
    assert outcome.code == 0, outcome.out
    assert list(outcome.found) == ["generate.ttft", "generate.itl", "memory.weights", "memory.working", "memory.peak"]
    assert "same_sides" in outcome.warnings and "scenario.trials" in outcome.warnings["not_applicable"]


@pytest.mark.parametrize(
    ("setting", "metric", "size"),
    [("spike", "working", 60), pytest.param("ballast", "peak", 80, marks=pytest.mark.slow)],
)
def test_a_candidate_that_holds_more_memory_is_caught(gate, setting, metric, size):
    shared = (
        "model.overrides.spike_mib=50",
        "scenario.method=forward",
        "scenario.warmup_runs=0",
        "--metric",
        f"memory.{metric}",
    )
    outcome = gate(f"model.overrides.{setting}_mib={size}", *shared)
    assert (outcome.code, outcome.found[f"memory.{metric}"]["verdict"]) == (1, "regression")
    if setting == "spike":
        assert outcome.found["memory.working"]["change"] == pytest.approx(0.2, abs=0.02)


def test_a_spent_budget_is_inconclusive_and_other_work_is_named(gate):
    outcome = gate("scenario.new_tokens=3", "scenario.new_tokens=2", *ONE_PAIR)
    assert (outcome.code, len(outcome.pairs)) == (3, 1)
    assert outcome.found["generate.ttft"]["more_seconds"] > 0 and "s more" in outcome.out
    assert "new_tokens 2 against 3" in outcome.warnings["different_work"]


@pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU has a device peak")
def test_other_tokens_are_named_and_an_unavailable_metric_does_not_pass(gate):
    outcome = gate("model.overrides.favourite_token=7", "--metric", "memory.device_peak")
    assert (outcome.code, len(outcome.pairs)) == (3, 1)
    assert "the device is a CPU" in outcome.found["memory.device_peak"]["reason"]
    assert "different tokens" in outcome.warnings["different_outputs"]


def test_a_sweep_gates_every_point_and_goes_on_after_a_failure(gate):
    outcome = gate("backend.seed=1", "-m", "model.overrides.fault=segfault,none", "--metric", "memory.weights")
    assert outcome.code == 1
    assert [(f["point"], f["side"], f["status"]) for f in outcome.verdict["failures"]] == [
        ("model.overrides.fault=segfault", side, "crashed") for side in SIDES
    ]
    assert (outcome.found["memory.weights"]["point"], outcome.found["memory.weights"]["verdict"]) == (
        "model.overrides.fault=none",
        "pass",
    )


@pytest.mark.parametrize(
    ("overrides", "flags", "cause"),
    [
        ("fault=segfault fault_after=5", (), "SIGSEGV"),
        ("fault=allocate", (), "Out of memory"),
        ("fault=hang fault_after=5", ("--hang-after", "3"), "hangs: it gave no answer in"),
        pytest.param("fault=hang", ("--hang-after", "2"), "used no CPU", marks=pytest.mark.slow),
        pytest.param("fault=hang", ("launcher.timeout=5",), "launcher.timeout=5", marks=pytest.mark.slow),
    ],
)
@pytest.mark.slow
def test_a_side_that_fails_ends_the_gate_with_its_cause(gate, overrides, flags, cause):
    candidate = " ".join(f"model.overrides.{override}" for override in overrides.split())
    outcome = gate(candidate, "--metric", "forward.latency", *flags)
    assert outcome.code == 1
    assert [failure["side"] for failure in outcome.verdict["failures"]] == ["candidate"]
    assert cause in outcome.out


@pytest.mark.parametrize(("cause", "code"), [("model.overrides.fault=raise", 1), ("backend.version=1.0", 2)])
def test_when_both_sides_are_broken_both_are_named(gate, cause, code):
    outcome = gate("", cause)
    assert (outcome.code, [failure["side"] for failure in outcome.verdict["failures"]]) == (code, list(SIDES))


@pytest.mark.slow
def test_the_peaks_of_a_forked_and_a_spawned_side_are_not_compared(gate):
    (pair,) = gate("", "--metric", "memory.peak", *ONE_PAIR).pairs
    pair["sides"]["candidate"]["start_method"] = "spawn"
    evidence = Evidence("point", Criteria.parse("5%", ["memory.peak"]))
    evidence.add(pair)
    assert "started differently" in next(evidence.comparisons(1)).reason


def test_a_failed_baseline_is_not_called_a_regression(gate):
    outcome = gate("", "--baseline", "model.overrides.fault=raise")
    assert (outcome.code, outcome.verdict["verdict"]) == (1, "inconclusive")
    assert "The baseline (error): RuntimeError: the model gave up" in outcome.out


@pytest.mark.parametrize("way", ["forecast", "failure", "flag"])
@pytest.mark.slow
def test_sides_that_do_not_fit_together_alternate(gate, monkeypatch, way):
    live, most, own_ask = set(), [], ProcessWorker.ask

    def ask(self, job, **arguments):
        live.add(self)
        others = sum(not worker._ended for worker in live) - 1
        if way == "failure" and others:
            raise PointFailure("Out of memory.", "out_of_memory")
        most.append(others)
        return own_ask(self, job, **arguments)

    monkeypatch.setattr(ProcessWorker, "ask", ask)
    if way == "forecast":
        monkeypatch.setattr(cgroup, "free_memory", lambda: 2**20)
    outcome = gate("backend.seed=1", "--metric", "forward.latency", *ONE_PAIR, *["--alternate"] * (way == "flag"))
    assert (outcome.pairs[0]["mode"], max(most), outcome.found["forward.latency"]["count"]) == ("alternating", 0, 1)
    assert "Whole processes alternated" in outcome.out


def test_options_that_would_react_to_the_other_worker_keep_the_sides_apart(known, monkeypatch):
    plain, isolated = (Composer().experiment([*known, *more]) for more in ([], ["launcher.device_isolation=true"]))
    monkeypatch.setattr(match, "devices_of", lambda experiment: ["GPU-1"])
    assert "device_isolation" in match.why_apart([plain, isolated])
    assert not match.why_apart([plain, plain])


@pytest.mark.slow
def test_sides_of_several_ranks_take_turns(gate):
    outcome = gate(
        "backend.seed=1", "launcher=torchrun", "launcher.nproc_per_node=2", "scenario.new_tokens=2", *ONE_PAIR
    )
    assert outcome.code == 3, outcome.out
    ranks = outcome.pairs[0]["sides"]["candidate"]["ranks"]
    assert [len(rank["calls"]) for rank in ranks] == [4 * outcome.pairs[0]["burst"]] * 2


SPINNER = """
def _on_prompt(self, input_ids):
    import threading
    def spin():
        while True:
            sum(range(10_000))
    if not self.prefills and self.config.fault == "spin":
        threading.Thread(target=spin, daemon=True).start()
        open(self.config.journal + ".pid", "w").write(str(os.getpid()))
    elif self.config.fault != "spin" and self.prefills > 3 and os.path.exists(self.config.journal + ".pid"):
        time.sleep(0.02)
        if os.path.exists(stat := f"/proc/{open(self.config.journal + '.pid').read()}/stat"):  # it may have finished
            open(self.config.journal, "a").write(open(stat).read().rpartition(")")[2].split()[0])
    self.prefills += 1
KnownForCausalLM._on_prompt = _on_prompt
"""


def test_a_worker_that_keeps_using_cpu_is_paused_during_the_others_turn(gate, known, tmp_path):
    folder = shutil.copytree(known[0].partition("=")[2], tmp_path / "spinner")
    (folder / "known_model.py").write_text(Path(known_model.__file__).read_text() + SPINNER)
    shared = (f"backend.model={folder}", f"model.overrides.journal={tmp_path / 'states'}", *ONE_PAIR)
    outcome = gate("model.overrides.fault=spin", "--metric", "forward.latency", *shared)
    assert outcome.pairs[0]["mode"] == "paused"
    assert "The candidate kept using" in outcome.warnings["busy_when_idle"]
    assert (tmp_path / "states").read_text().count("T") >= 4


def test_a_secret_reaches_no_output_and_an_earlier_gate_is_kept(gate, tmp_path):
    for _ in range(2):
        outcome = gate("backend.model_kwargs.token=hf_gate_secret", "--metric", "memory.weights")
    assert len(list(outcome.folder.rglob("pair-0001.json"))) == 2
    texts = [path.read_text() for path in tmp_path.rglob("*") if path.is_file()]
    assert "hf_gate_secret" not in outcome.out + outcome.err + "".join(texts)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("", "Say how the sides differ"),
        ("--candidate backend.sede=1", "Did you mean seed"),
        ('--candidate "a=\'b"', "cannot be split"),
        ("--candidate backend.seed=1,2", "Add -m"),
        ("--candidate launcher=inline", "launcher=process"),
        ("--candidate= --metric forward.latncy", "Did you mean forward.latency"),
        ("--candidate= --metric forward.latency=fast", "percentage"),
        ("--candidate= --metric forward.throughput=100%", "cannot fall"),
        ("--candidate= --metric generate.itl scenario.method=forward", "scenario.method=generate"),
        ("--candidate= --metric memory.peak scenario.memory=false", "scenario.memory=true"),
        ("--candidate= --threshold 5", "such as 5%"),
        ("--candidate= --budget nan", "seconds above 0"),
        ("--candidate= --json .", "is a folder"),
    ],
)
def test_a_bad_command_is_refused_before_anything_runs(bench, known, words, cause):
    outcome = bench("gate", *known, *shlex.split(words))
    assert (outcome.code, outcome.folder.exists()) == (2, False)
    assert cause in outcome.err

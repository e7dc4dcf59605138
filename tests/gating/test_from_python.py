"""`steadybench.gate` and `steadybench.compare`."""

import json
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.sweeps import save_point

import steadybench
from steadybench.studies import match


@pytest.fixture
def gate(bench, known, tmp_path, monkeypatch):
    monkeypatch.setattr(match, "MOST_TURNS", 2)
    shared = [*known, f"output_dir={tmp_path}", "scenario.method=forward", "scenario.efficiency=false"]

    def run(**options):
        monkeypatch.delenv("PYTEST_CURRENT_TEST", raising=False)
        return steadybench.gate(overrides=shared, **options)

    return run


def test_a_gate_is_quiet_and_true_only_if_it_passes(gate, capsys, tmp_path):
    handlers = {number: signal.getsignal(number) for number in signal.valid_signals()}
    heavier = gate(baseline={"backend.torch_dtype": "float16"}, metrics={"memory.weights": 0.1})
    (found,) = heavier.comparisons
    assert (heavier.verdict, heavier.exit_code, heavier.ok, bool(heavier)) == ("regression", 1, False, False)
    assert (found.metric, found.threshold, found.change) == ("memory.weights", 0.1, pytest.approx(1))
    assert heavier.to_dict() == json.loads(next(tmp_path.rglob("verdict.json")).read_text())
    assert str(heavier).startswith("Regression") and "| memory.weights |" in heavier.markdown()
    assert capsys.readouterr() == ("", "")
    assert handlers == {number: signal.getsignal(number) for number in handlers}
    assert gate(candidate="backend.seed=1 scenario.warmup_runs=0", metrics="memory.weights", verbose=True)
    assert capsys.readouterr().out.startswith("Pass")


@pytest.mark.slow
def test_gates_in_threads_end_a_side_that_hangs(known, tmp_path):
    """With fork servers of their own, which the kernel ties to the threads that started them."""

    def gate(name, candidate):
        shared = [*known, f"output_dir={tmp_path / name}", "scenario.efficiency=false"]
        return steadybench.gate(None, shared, candidate=candidate, metrics=["forward.latency=300%"], hang_after=5)

    with ThreadPoolExecutor(2) as pool:
        hung, same = pool.map(gate, "ab", ["model.overrides.fault=hang model.overrides.fault_after=5", ""])
    assert [(failure.side, failure.status) for failure in hung.failures] == [("candidate", "timeout")]
    assert same.ok, same


def test_an_interrupt_reaches_the_caller_and_the_verdict_is_stored(gate, monkeypatch, tmp_path):
    monkeypatch.setattr(match.Match, "play", lambda self, needs: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt, match="gates"):
        gate(candidate="")
    assert json.loads(next(tmp_path.rglob("verdict.json")).read_text())["interrupted"]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({}, "how the sides differ"),
        ({"candidate": {"backend.sede": 1}}, "Did you mean seed"),
        ({"candidate": "", "threshold": 5}, "such as 5%"),
        ({"candidate": "", "budget": 0}, "seconds above 0"),
        ({"candidate": "", "floors": {"quality.kl": 0.1}}, "lower is better"),
    ],
)
def test_a_refusal_raises(gate, tmp_path, options, cause):
    with pytest.raises(steadybench.ConfigError, match=cause):
        gate(**options)
    assert not list(tmp_path.iterdir())


def test_compare_gives_what_the_command_does(bench, tmp_path, capsys):
    old, new = tmp_path / "old", tmp_path / "new"
    save_point(old, 0.01, batch=1)
    save_point(new, 0.02, batch=4)
    found = steadybench.compare(old, str(new), metrics=["forward.latency"], ignore="scenario.input_shapes.batch_size")
    assert capsys.readouterr() == ("", "") and found.comparisons[0].change == pytest.approx(1)
    flags = ("--metric=forward.latency", "--ignore=scenario.input_shapes.batch_size", "--json", tmp_path / "v.json")
    assert bench("compare", old, new, *flags).out == str(found)
    assert json.loads((tmp_path / "v.json").read_text()) == found.to_dict()
    with pytest.raises(steadybench.ConfigError, match="does not exist"):
        steadybench.compare(old, tmp_path / "absent")

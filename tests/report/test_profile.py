"""`scenario.profile=true`."""

import json

import pytest
from support.commands import QUICK, warning

from steadybench.core import store
from steadybench.measure import turns
from steadybench.views.html.detail import detail

PROFILED = (*QUICK, "scenario.profile=true", "scenario.efficiency=false")


def traces(run):
    return sorted(run.folder.rglob("trace.*.json"))


@pytest.mark.slow
def test_one_call_is_traced_and_an_older_trace_is_kept(bench, bert):
    words = (f"backend.model={bert}", "scenario.trials=2", "scenario.memory=false", *PROFILED)
    run = bench(*words)
    (trace,) = traces(run)
    found = run.ok["trials"][0]["ranks"][0]["profile"]
    events = [event.get("name") for event in json.loads(trace.read_text())["traceEvents"]]
    layers = json.loads((bert / "config.json").read_text())["num_hidden_layers"]
    assert events.count("aten::scaled_dot_product_attention") == layers
    assert all(events.count(operator["name"]) >= operator["calls"] > 0 for operator in found["operators"])
    seconds = [operator["seconds"] for operator in found["operators"]]
    assert seconds == sorted(seconds, reverse=True) and sum(seconds) <= found["seconds"] * 1.001
    assert run.result["metrics"]["forward.latency"]["count"] == 4
    html = detail(store.read(trace.with_name("result.json")), 100)["html"]
    assert all(found["operators"][0]["name"] in text and str(trace) in text for text in (run.out, html))
    before = trace.read_bytes()
    assert len(traces(bench(*words))) == 2 and trace.read_bytes() == before


def test_a_profiler_that_fails_costs_no_samples(bench, bert, monkeypatch):
    def broken(session, **_):
        raise RuntimeError("no counters")

    monkeypatch.setattr(turns, "profile", broken)
    run = bench(f"backend.model={bert}", "launcher=inline", "scenario.memory=false", *PROFILED)
    assert "no counters" in warning(run.ok, "no_profile") and not traces(run)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "ranks"),
    [(["launcher=process"], 1), (["launcher=torchrun", "launcher.nproc_per_node=2"], 2), (["backend=onnxruntime"], 1)],
    ids=["process", "torchrun", "onnxruntime"],
)
def test_every_rank_of_every_launcher_and_backend_has_a_trace(bench, bert, words, ranks):
    run = bench(f"backend.model={bert}", *words, *PROFILED)
    named = [rank["profile"]["trace"] for rank in run.ok["trials"][0]["ranks"]]
    assert len(named) == ranks and named == [trace.name for trace in traces(run)]
    assert all(json.loads(trace.read_text()) for trace in traces(run))

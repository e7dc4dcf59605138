import json

import pytest
from support.commands import QUICK

pytestmark = pytest.mark.gpu


def test_a_profile_lists_the_kernels_of_its_trace(bench, llama):
    run = bench(f"backend.model={llama}", "backend.device=cuda", "scenario.profile=true", *QUICK)
    found = run.ok["trials"][0]["ranks"][0]["profile"]
    (trace,) = run.folder.rglob(found["trace"])
    events = json.loads(trace.read_text())["traceEvents"]
    on_gpu = [event for event in events if event.get("cat") in ("kernel", "gpu_memcpy", "gpu_memset")]
    assert found["device"] == "cuda" and "GPU time" in run.out
    assert found["seconds"] == pytest.approx(sum(event["dur"] for event in on_gpu) / 1e6, rel=0.05)

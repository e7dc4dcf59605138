"""What only a GPU does, with stand-ins. tests/gpu has the real checks."""

import pytest
import torch
from support.started import FORWARD, said

from steadybench.engines.pytorch.base import GpuGrowth, MpsClock


@pytest.mark.parametrize("pool", [(0, 0), (0, 1)])
def test_working_memory_is_unavailable_beside_a_cuda_graphs_pool(start, llama, monkeypatch, pool):
    segments = [{"segment_pool_id": (0, 0)}, {"segment_pool_id": pool}]
    allocator = {"memory_allocated": 100, "max_memory_allocated": 130, "reset_peak_memory_stats": None}
    for name, answer in (allocator | {"memory_snapshot": segments, "get_allocator_backend": "native"}).items():
        monkeypatch.setattr(torch.cuda, name, lambda *gpu, answer=answer: answer)
    scenario = start(llama, FORWARD, "scenario.memory=true")
    monkeypatch.setattr(scenario.engine, "call_meters", lambda: [GpuGrowth([torch.device("cuda", 0)])])
    record = scenario.finish()
    if any(pool):
        assert "memory.working" not in record["memory"] and "CUDA graphs" in record["unavailable"]["memory.working"]
    else:
        assert record["memory"]["memory.working"][0] == 30


def test_mps_says_that_it_waits_at_every_token(start, llama, monkeypatch):
    scenario, waits = start(llama, "scenario.new_tokens=3"), []
    assert not said(scenario, "waits_at_tokens")
    monkeypatch.setattr(torch.mps, "synchronize", lambda: waits.append(1))
    monkeypatch.setattr(scenario.session, "device", "mps")
    clock = MpsClock()
    clock.time(scenario.engine.generate(clock.mark))
    assert len(waits) == 3 + 2 and "every token" in said(scenario, "waits_at_tokens")

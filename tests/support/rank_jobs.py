"""Jobs that look at a worker from the inside. A worker finds them through PYTHONPATH."""

import os
import time
from pathlib import Path

import torch

from steadybench.measure.session import Progress
from steadybench.scenarios.inference import Inference
from support import known_model


def start(session):
    session.kept = Inference(session)
    session.kept.start()
    return {"pid": os.getpid(), "cores": sorted(os.sched_getaffinity(0)), "env": dict(os.environ)}


def logits(session):
    return session.kept.engine.model(input_ids=torch.arange(3, 19).view(2, 8)).logits.tolist()


def tokens(session):
    return session.kept.call().tolist()


def stored_bytes(session):
    """A part that is only a view keeps the whole weight in memory, unless it views the checkpoint's own file."""
    lines = [line for line in Path("/proc/self/maps").read_text().splitlines() if line.endswith(".safetensors")]
    mapped = [range(*(int(end, 16) for end in line.split()[0].split("-"))) for line in lines]
    sizes = {}
    for weight in session.kept.engine.model.parameters():
        part = getattr(weight, "_local_tensor", weight)
        in_file = any(part.data_ptr() in span for span in mapped)
        sizes[part.data_ptr()] = part.nbytes if in_file else part.untyped_storage().nbytes()
    return sum(sizes.values())


def finish(session):
    session.kept.measure()
    return session.kept.finish()


def fail_on(session, rank, fault):
    """The other ranks wait for this one in a collective."""
    if session.ranks.rank == rank:
        time.sleep(0.1)
        known_model._misbehave(fault)
    session.ranks.start_together()


def hold(session, mib, seconds):
    session.report(Progress("loading"))
    held = torch.ones(mib * 2**20, dtype=torch.uint8)
    time.sleep(seconds)
    return held.numel()

"""Jobs that look at a worker from the inside. A worker finds them through PYTHONPATH."""

import os
import time

import torch

from steadybench.runtime.scenarios.inference import Inference
from support import known_model


def start(session):
    session.scenario = Inference(session)
    session.scenario.start()
    return {"pid": os.getpid(), "cores": sorted(os.sched_getaffinity(0)), "env": dict(os.environ)}


def logits(session):
    return session.scenario.backend.model(input_ids=torch.arange(3, 19).view(2, 8)).logits.tolist()


def tokens(session):
    return session.scenario.call().tolist()


def finish(session):
    session.scenario.measure()
    return session.scenario.finish()


def fail_on(session, rank, fault):
    """The other ranks wait for this one in a collective."""
    if session.scenario.ranks.rank == rank:
        time.sleep(0.1)
        known_model._misbehave(fault)
    session.scenario.ranks.start_together()


def hold(session, mib, seconds):
    held = torch.ones(mib * 2**20, dtype=torch.uint8)
    time.sleep(seconds)
    return held.numel()

"""Factories for model=custom, whose times and memory are known."""

import json
import sys
import time


def _wait(seconds):
    end = time.perf_counter() + seconds
    while time.perf_counter() < end:
        pass


def _timed(seconds, journal, own):
    """The journal gets each call's time by this clock, and whether an ML library has been imported."""
    started = time.perf_counter()
    _wait(seconds)
    own.append(time.perf_counter() - started)
    if journal and len(own) == 12:
        libraries = sorted({"torch", "numpy", "transformers"} & sys.modules.keys())
        with open(journal, "w") as file:
            json.dump({"seconds": own, "libraries": libraries}, file)


def function(ms=1.0, journal=None, mib=0):
    own = []
    return lambda: (_timed(ms / 1000, journal, own), len(bytearray(b"x") * (mib * 2**20)))


def module(ms=1.0, journal=None):
    import torch

    own = []

    class Known(torch.nn.Linear):
        def forward(self, rows):
            _timed(ms / 1000, journal, own)
            return rows

    return Known(4, 4), torch.ones(3, 4)


def mlp(width=64, batch=8, form="tensor", unseeded=False):
    import torch

    class Mlp(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.embed = torch.nn.Embedding(4, width)
            self.layers = torch.nn.Sequential(*(torch.nn.Sequential(torch.nn.Linear(width, width)) for _ in range(2)))
            self.dropout = torch.nn.Dropout()

        def forward(self, rows, ids=None, scale=1):
            return {"scores": self.dropout(self.layers(rows if ids is None else rows + self.embed(ids))) * scale}

    if unseeded:
        torch.seed()
    rows, ids = torch.randn(batch, width), torch.zeros(batch, dtype=torch.long)
    return Mlp(), {"tensor": rows, "tuple": (rows, ids), "dict": {"rows": rows, "ids": ids}}[form]

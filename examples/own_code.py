"""Factories for `model=custom`: a module, and a plain function."""

import json


def mlp(width=1024, batch=32):
    from torch import nn, randn

    layers = [nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)) for _ in range(4)]
    return nn.Sequential(*layers), randn(batch, width)


def parse(rows=10_000):
    text = json.dumps([{"id": row, "name": f"row {row}"} for row in range(rows)])
    return lambda: json.loads(text)

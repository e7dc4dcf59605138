"""Factories of modules to train, whose times, sizes and faults are known; and the bare loop to hold steps against."""

import os
import time

import torch
from torch import nn


def _wait(ms):
    """A sleep overshoots, so the last millisecond is spun."""
    end = time.perf_counter() + ms / 1000
    time.sleep(max(0, ms - 1) / 1000)
    while time.perf_counter() < end:
        pass


def timed(forward_ms=0.0, backward_ms=0.0, batch=4, tokens=16, failing=(), fault="loss"):
    """In the passes numbered in `failing`, from 1, it takes no time and has a NaN loss or an infinite gradient."""

    class Slow(torch.autograd.Function):
        @staticmethod
        def forward(ctx, value, fails):
            ctx.fails = fails
            _wait(0 if fails else forward_ms)
            return value + (torch.nan if fails and fault == "loss" else 0)

        @staticmethod
        def backward(ctx, gradient):
            _wait(0 if ctx.fails else backward_ms)
            return gradient * (torch.inf if ctx.fails and fault == "overflow" else 1), None

    class Timed(nn.Module):
        passes = 0

        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.ones(()))

        def forward(self, ids):
            self.passes += 1
            return Slow.apply(self.weight, self.passes in failing)

    return Timed(), torch.zeros(batch, tokens, dtype=torch.long)


def blocks(width=32, depth=3, batch=8, returns="output", frozen=0, spare=False, by_rank=False):
    """`by_rank` gives each rank its own part of the batch."""

    class Blocks(nn.Module):
        def __init__(self):
            super().__init__()
            layers = (nn.Sequential(nn.Linear(width, width), nn.Tanh(), nn.Linear(width, width)) for _ in range(depth))
            self.layers = nn.Sequential(*layers)
            self.layers[:frozen].requires_grad_(False)
            self.spare = nn.Linear(1, 1) if spare else None

        def forward(self, rows):
            output = self.layers(rows)
            loss = (output - 1).abs().mean()
            forms = {"output": output, "loss": loss, "pair": (output, loss), "map": {"other": 2 * loss, "loss": loss}}
            return forms.get(returns, output.detach())

    module, rows = Blocks(), torch.randn(batch, width)
    return module, rows.chunk(int(os.environ["WORLD_SIZE"]))[int(os.environ["RANK"])] if by_rank else rows


def bare_losses(model, loss_of, steps, optimizer=torch.optim.AdamW, batches=(None,), clip=None, **arguments):
    """PyTorch's own loop, with the default seed and rate."""
    weights = [weight for weight in model.train().parameters() if weight.requires_grad]
    optimizer, losses = optimizer(weights, **{"lr": 5e-5} | arguments), []
    torch.manual_seed(42)
    with torch.enable_grad():
        for _ in range(steps):
            losses.append(0)
            for batch in batches:
                loss = loss_of(batch) / len(batches)
                loss.backward()
                losses[-1] += loss.item()
            if clip:
                nn.utils.clip_grad_norm_(weights, clip)
            optimizer.step()
            optimizer.zero_grad()
    return losses

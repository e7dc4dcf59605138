"""The user's own code, whose calls take a known time: how true `bench` is, and what a whole command adds."""

import argparse
import subprocess
import tempfile
import time
from pathlib import Path
from statistics import median

from common import BENCH, machine, ratio

import steadybench

FACTORIES = Path(__file__).resolve().parents[1] / "tests" / "support" / "factories.py"


def run(backend, factory, ms):
    """The reported latency ÷ the true one, and the command's seconds beyond those of its calls."""
    with tempfile.TemporaryDirectory() as scratch:
        own = ["model=custom", f"backend={backend}", f"model.factory={FACTORIES}:{factory}", f"model.kwargs.ms={ms}"]
        started = time.perf_counter()
        subprocess.run([BENCH, *own, "scenario.duration=1"], cwd=scratch, check=True, capture_output=True)
        seconds = time.perf_counter() - started
        (result,) = steadybench.load(scratch)
    (rank,) = result.trials[0]["ranks"]
    calls = sum(call["latency"] for call in [rank["first_call"], *rank["calls"]]) + sum(rank["warmup"])
    return result.value("forward.latency") / (ms / 1000), seconds - calls


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    print(machine())
    for backend, factory in (("python", "function"), ("pytorch", "module")):
        for ms in (2, 20):
            ratios, added = zip(*(run(backend, factory, ms) for _ in range(options.rounds)), strict=True)
            print(f"A {factory} of {ms} ms: reported / true = {ratio(ratios, 4)}")
            print(f"  the command adds a median of {median(added):.2f} s to its calls, and at most {max(added):.2f} s")


if __name__ == "__main__":
    main()

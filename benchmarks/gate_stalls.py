"""Whether `bench gate`, with default flags, catches a candidate that stalls on every Nth token or call.

    python benchmarks/gate_stalls.py                                 40 gates: tokens and calls in turn, N from 10 to 2
    python benchmarks/gate_stalls.py --gates 2 --call-seconds 0.5    the calls are those of a slow model

A stall lasts a fifth as long as the N tokens or calls that led to it, so it raises their mean by 20% on any machine.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from statistics import median

from common import BENCH, machine

STALL = """
import time

class Stall:
    def __init__(self, every):
        self.every, self.spans = every, []

    def after(self, started):
        self.spans.append(time.perf_counter() - started)
        if len(self.spans) == self.every:
            end, self.spans = time.perf_counter() + 0.2 * sum(self.spans), []
            while time.perf_counter() < end:  # a sleep would overshoot
                pass
"""
# A fixed amount of work, whose time moves with the machine's speed.
CALLS = """
def make(work, every=0):
    stall = Stall(every)

    def call():
        started = time.perf_counter()
        sum(range(work))
        stall.after(started)

    return call
"""
TOKENS = """
def forward(self, input_ids, attention_mask=None, past_key_values=None, own=KnownForCausalLM.forward, **kwargs):
    output = own(self, input_ids)
    if not hasattr(self, "stall"):
        self.stall = Stall(self.config.every)
    if input_ids.shape[1] == 1:
        self.stall.after(self.token_at)
    self.token_at = time.perf_counter()
    return output

KnownForCausalLM.forward = forward
"""


def subjects(folder, call_seconds):
    """For each kind of stall: the shared overrides, the key that sets N, and the metric that must show it."""
    from support.models import save_known

    model = save_known(folder / "known", every=0)
    with (model / "known_model.py").open("a") as code:
        code.write(STALL + TOKENS)
    (folder / "calls.py").write_text(STALL + CALLS)
    started = time.process_time()
    sum(range(10**7))
    work = round(10**7 * call_seconds / (time.process_time() - started))
    tokens = [f"backend.model={model}", "backend.model_kwargs.trust_remote_code=true", "scenario.new_tokens=12"]
    calls = ["backend=python", "model=custom", f"model.factory={folder / 'calls.py'}:make", f"model.kwargs.work={work}"]
    return [
        ("token", tokens, "model.overrides.every", "generate.itl"),
        ("call", calls, "model.kwargs.every", "forward.latency"),
    ]


def gate(folder, shared, candidate):
    words = ["gate", *shared, f"--candidate={candidate}", f"output_dir={folder}", f"--json={folder / 'v.json'}"]
    done = subprocess.run([BENCH, *words], capture_output=True, text=True)
    verdict = json.loads((folder / "v.json").read_text()) if done.returncode in (0, 1, 3) else None
    if not verdict or verdict["failures"]:
        sys.exit(done.stdout + done.stderr)
    return verdict


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--gates", type=int, default=40)
    parser.add_argument("--call-seconds", type=float, default=0.005)
    options = parser.parse_args()
    print(machine())
    counts, seconds = Counter(), []
    with tempfile.TemporaryDirectory() as name:
        kinds = subjects(Path(name), options.call_seconds)
        for number in range(options.gates):
            (kind, shared, key, metric), every = kinds[number % 2], 10 - number // 2 % 9
            started = time.monotonic()
            verdict = gate(Path(name, str(number)), shared, f"{key}={every}")
            seconds.append(time.monotonic() - started)
            (found,) = (found for found in verdict["comparisons"] if found["metric"] == metric)
            counts[found["verdict"]] += 1
            print(
                f"1 {kind} in {every}: {found['verdict']}; {metric} {found['typical']['change']:+.1%} typical, "
                f"{found['total']['change']:+.1%} total; {found['count']} pairs, {seconds[-1]:.0f} s",
                flush=True,
            )
    found = ", ".join(f"{counts[word]} {word}" for word in ("regression", "inconclusive", "pass", "improvement"))
    print(f"\n{options.gates} gates: {found}; median {median(seconds):.1f} s, {sum(seconds):.0f} s in all")


if __name__ == "__main__":
    main()

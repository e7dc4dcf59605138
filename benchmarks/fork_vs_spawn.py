"""Whether a forked worker's figures agree with a spawned one's. One sweep interleaves the trials of the two."""

import argparse
import tempfile
from pathlib import Path

from common import machine, ratio
from support.models import save_llama

import steadybench


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=10)
    trials = parser.parse_args().trials
    with tempfile.TemporaryDirectory() as scratch:
        sizes = {"hidden_size": 256, "intermediate_size": 688, "num_hidden_layers": 4, "vocab_size": 8000}
        model = save_llama(Path(scratch, "model"), **sizes)
        overrides = [f"backend.model={model}", f"output_dir={scratch}/out", "print_report=false", "backend.device=cpu"]
        overrides += ["scenario.input_shapes={batch_size:8,sequence_length:96}", "scenario.new_tokens=8"]
        overrides += [
            f"scenario={{trials:{trials},duration:1,warmup_runs:3}}",
            "launcher.start_method=forkserver,spawn",
        ]
        forked, spawned = steadybench.sweep(overrides=overrides)
    assert [result.effective["start_method"] for result in (forked, spawned)] == ["forkserver", "spawn"]
    print(machine())
    for name in ("generate.latency", "memory.working", "memory.peak"):
        pairs = zip(forked.metrics[name]["trial_values"], spawned.metrics[name]["trial_values"], strict=True)
        print(f"{name}: forked / spawned = {ratio([a / b for a, b in pairs])}")


if __name__ == "__main__":
    main()

"""The command's timings against a bare loop's, on a model whose prefill and token times are set.

Each round runs `bench` and then the bare loop. The bare loop has no hook, so its time to first token is a call
of one token, and its time between tokens is what ten more add.
"""

import argparse
import subprocess
import tempfile
import time
from pathlib import Path
from statistics import median

import torch
import transformers
from common import BENCH, machine, ratio
from support.models import save_known

import steadybench

TOKENS, CALLS = 11, 10


def bare_loop(model):
    prompt = torch.randint(3, 64, (1, 32))

    def typical(tokens):
        times = []
        for _ in range(2 + CALLS):
            start = time.perf_counter()
            model.generate(prompt, attention_mask=torch.ones_like(prompt), min_new_tokens=tokens, max_new_tokens=tokens)
            times.append(time.perf_counter() - start)
        return median(times[2:])

    whole, first = typical(TOKENS), typical(1)
    return {"generate.latency": whole, "generate.ttft": first, "generate.itl": (whole - first) / (TOKENS - 1)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=4)
    rounds = parser.parse_args().rounds
    with tempfile.TemporaryDirectory() as scratch:
        folder = save_known(Path(scratch, "model"), prefill_seconds=0.1, token_seconds=0.02, cold_seconds=1.0)
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True)
        command = [
            BENCH,
            f"backend.model={folder}",
            "backend.model_kwargs.trust_remote_code=true",
            "backend.device=cpu",
        ]
        command += [f"scenario={{new_tokens:{TOKENS},iterations:{CALLS},duration:0,warmup_runs:2}}", "output_dir=out"]
        pairs = []
        for _ in range(rounds):
            subprocess.run(command, cwd=scratch, check=True, capture_output=True)
            pairs.append((steadybench.load(Path(scratch, "out"))[0], bare_loop(model)))
    print(machine())
    for name in pairs[0][1]:
        ours = median(result.value(name) for result, _ in pairs)
        print(
            f"{name}: {1000 * ours:.2f} ms; bench / bare = {ratio([r.value(name) / bare[name] for r, bare in pairs])}"
        )


if __name__ == "__main__":
    main()

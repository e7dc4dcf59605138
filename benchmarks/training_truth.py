"""How true a training step's time is: on a module whose passes take known times, and against a bare loop.

The bare loop has a model of its own, from the same checkpoint and seed. The two take turns in one process, so their
losses can be compared too.
"""

import argparse
import math
import random
import tempfile
import time
from statistics import median

import torch
from common import machine, ratio, run
from support import trainees

import steadybench
from steadybench.compose.composer import Composer
from steadybench.measure.session import Session
from steadybench.scenarios.training import Training

FORWARD, BACKWARD, BATCH = 0.04, 0.08, 4  # seconds, and rows
BLOCKS = 8  # the interval is over these stretches of the run


def known(ranks):
    words = [
        "-m",
        "model=custom",
        f"model.factory={trainees.__file__}:timed",
        "backend.device=cpu",
        "scenario=training",
    ]
    words += [f"model.kwargs={{forward_ms:{1000 * FORWARD},backward_ms:{1000 * BACKWARD},batch:{BATCH}}}"]
    words += ["scenario={iterations:10,duration:0,warmup_runs:2,memory:false,efficiency:false}"]
    with tempfile.TemporaryDirectory() as scratch:
        launcher = f"launcher={'torchrun' if ranks > 1 else 'process'}"
        run(*words, launcher, "scenario.gradient_accumulation_steps=1,4", f"output_dir={scratch}")
        results = steadybench.load(scratch)
    for result in sorted(results, key=lambda result: result.effective["samples_per_step"]):
        batches = result.effective["gradient_accumulation_steps"]
        step = batches * (FORWARD + BACKWARD)
        truths = {"latency": step, "throughput": ranks * batches * BATCH / step}
        truths |= {"forward_latency": batches * FORWARD, "backward_latency": batches * BACKWARD}
        shares = [f"{result.value(f'train.{name}') / truth:.4f}" for name, truth in truths.items()]
        print(f"| {ranks}", batches, *shares, sep=" | ", end=" |\n", flush=True)


def real(name, pairs, overrides):
    words = ["scenario=training", f"backend.model={name}", "backend={device:cpu,torch_dtype:float32}"]
    session = Session(Composer().experiment([*words, "scenario={warmup_runs:0,memory:false}", *overrides]))
    with session.cleanup:
        scenario = Training(session)
        scenario.start()
        torch.manual_seed(42)  # for a head that the checkpoint lacks
        model = type(scenario.engine.base).from_pretrained(name, dtype=torch.float32).train()
        optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)
        inputs = {key: torch.from_numpy(array) for key, array in scenario.engine.workload.inputs.items()}

        def bare():
            start = time.perf_counter()
            loss = model(**inputs, **scenario.engine.workload.kwargs).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            return {"latency": time.perf_counter() - start, "loss": loss.item()}

        torch.manual_seed(42)
        sides, steps = {"ours": scenario.loop.call, "bare": bare}, [{"ours": scenario.first_call, "bare": bare()}]
        for number in range(pairs):
            steps.append({})
            for side in random.sample(list(sides), 2):
                torch.manual_seed(number)  # for dropout
                steps[-1][side] = sides[side]()
    logs = [math.log(step["ours"]["latency"] / step["bare"]["latency"]) for step in steps[1:]]
    blocks = [math.exp(median(logs[n * pairs // BLOCKS : (n + 1) * pairs // BLOCKS])) for n in range(BLOCKS)]
    gap = max(abs(step["ours"]["loss"] - step["bare"]["loss"]) for step in steps)
    seconds = median(step["bare"]["latency"] for step in steps)
    print(f"{name}: {1000 * seconds:.0f} ms, {pairs} pairs; ours / bare = {ratio(blocks)}")
    first, last = (steps[index]["ours"]["loss"] for index in (0, -1))
    print(f"  the loss falls from {first:.4g} to {last:.4g}, and differs from the bare loop's by at most {gap:.2g}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", help="for the real model, such as backend.task=text-classification")
    parser.add_argument("--only", choices=["known", "real"])
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--pairs", type=int, default=64)
    options = parser.parse_args()
    print(machine())
    if options.only != "real":
        print("Reported ÷ true:\n| Ranks | Batches | Step | Throughput | Forward | Backward |\n" + "| ---: " * 6 + "|")
        known(1)
        known(2)
    if options.only != "known":
        real(options.model, options.pairs, options.overrides)


if __name__ == "__main__":
    main()

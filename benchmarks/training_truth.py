"""How true a training step's time is: on a module whose passes take known times, and on a real model.

Each takes turns with a bare loop, which has a copy of its own from the same seed, so their losses can be compared too.
The known times leave out AdamW's update and the all-reduce, which the bare loop has.
"""

import argparse
import math
import random
import tempfile
import time
from contextlib import nullcontext
from pathlib import Path
from statistics import median

from common import machine, ratio

from steadybench.analysis.metrics import compute
from steadybench.compose.composer import Composer
from steadybench.measure.session import Session
from steadybench.scenarios.training import Training
from steadybench.studies.bench import Bench, Entrant, Observer

HERE = Path(__file__).resolve().parent
BRIEF = ["scenario=training", "backend={device:cpu,torch_dtype:float32}", "scenario={warmup_runs:0,memory:false}"]
KNOWN = [(1, 1, 40), (1, 4, 40), (2, 1, 40), (2, 4, 40), (2, 1, 100)]  # ranks, batches, and a forward pass in ms
ROWS, BLOCKS = 4, 8  # the interval is over so many stretches of a run


def in_turns(scenario, model, loss_of, pairs):
    """Of a started scenario and a bare loop on `model`: each one's first step, and then so many more."""
    import torch

    batches, optimizer = scenario.config.gradient_accumulation_steps, torch.optim.AdamW(model.parameters(), lr=5e-5)

    def bare():
        scenario.session.ranks.start_together()
        start = time.perf_counter()
        for left in reversed(range(batches)):
            with model.no_sync() if left and scenario.session.distributed else nullcontext():
                loss = loss_of(model)
                (loss / batches if batches > 1 else loss).backward()
        optimizer.step()
        optimizer.zero_grad()
        return {"latency": time.perf_counter() - start, "loss": loss.item()}

    torch.manual_seed(42)
    sides, steps = {"ours": scenario.loop.call, "bare": bare}, [{"ours": scenario.first_call, "bare": bare()}]
    for number in range(pairs):
        steps.append({})
        for side in random.Random(number).sample(list(sides), 2):  # in the same order on every rank
            torch.manual_seed(number)  # for dropout
            steps[-1][side] = sides[side]()
    return steps


def known_job(session):
    from support import trainees
    from torch.nn.parallel import DistributedDataParallel

    scenario = Training(session)
    scenario.start()
    module, ids = trainees.timed(**session.experiment.model.kwargs)
    steps = in_turns(
        scenario, DistributedDataParallel(module) if session.distributed else module, lambda it: it(ids), 10
    )
    scenario.calls = [step["ours"] for step in steps[1:]]
    return {"record": scenario.finish(), "bare": [step["bare"]["latency"] for step in steps[1:]]}


def known(bench, log, ranks, batches, ms):
    words = [*BRIEF, "model=custom", f"model.factory={HERE.parent}/tests/support/trainees.py:timed"]
    words += [f"model.kwargs={{forward_ms:{ms},backward_ms:{2 * ms},batch:{ROWS}}}", f"launcher.env.PYTHONPATH={HERE}"]
    words += [f"scenario.gradient_accumulation_steps={batches}", f"launcher={'torchrun' if ranks > 1 else 'process'}"]
    answers = bench.ask(Entrant(Composer().experiment(words), log), "training_truth.known_job")
    metrics = compute([[answer["record"] for answer in answers]])
    step, rate = (metrics[f"train.{name}"]["value"] for name in ("latency", "throughput"))
    truth, bare = batches * 3 * ms / 1000, median(map(max, zip(*(answer["bare"] for answer in answers), strict=True)))
    shares = (step / truth, rate / (ranks * batches * ROWS / truth), step / bare)
    print(f"| {ranks}", batches, f"{ms} + {2 * ms} ms", *(f"{share:.3f}" for share in shares), sep=" | ", end=" |\n")


def real(name, pairs, overrides):
    import torch

    session = Session(Composer().experiment([*BRIEF, f"backend.model={name}", *overrides]))
    with session.cleanup:
        scenario = Training(session)
        scenario.start()
        torch.manual_seed(42)  # for a head that the checkpoint lacks
        model = type(scenario.engine.base).from_pretrained(name, dtype=torch.float32).train()
        workload = scenario.engine.workload
        inputs = {key: torch.from_numpy(array) for key, array in workload.inputs.items()} | workload.kwargs
        steps = in_turns(scenario, model, lambda it: it(**inputs).loss, pairs)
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
    parser.add_argument("--pairs", type=int, default=128)
    options = parser.parse_args()
    print(machine())
    if options.only != "real":
        print("| Ranks | Batches | Passes | Step ÷ known | Throughput ÷ known | Step ÷ bare |\n" + "| ---: " * 6 + "|")
        with Bench(Observer()) as bench, tempfile.TemporaryDirectory() as scratch:
            for case in KNOWN:
                known(bench, Path(scratch, "worker.log"), *case)
    if options.only != "known":
        real(options.model, options.pairs, options.overrides)


if __name__ == "__main__":
    main()

"""What steadybench's timed call adds to a bare one. Both use one model in one process, and take turns."""

import gc
import math
import random
import time
from statistics import median

import torch
from common import ratio

from steadybench.compose.composer import Composer
from steadybench.measure.session import Session
from steadybench.scenarios.inference import Inference

_BLOCKS = 10  # the interval is over these stretches of the run, since neighbouring calls are not independent


def _bare_call(scenario):
    model, workload = scenario.engine.base, scenario.engine.workload
    inputs = {name: torch.from_numpy(array) for name, array in workload.inputs.items()} | workload.kwargs
    function = model.generate if workload.method == "generate" else model

    def call():
        start = time.perf_counter()
        output = function(**inputs)
        return time.perf_counter() - start, output

    return lambda: call()[0]


def compare(label, seconds, *overrides):
    experiment = Composer().experiment(["backend.device=cpu", "scenario.warmup_runs=5", *overrides])
    session = Session(experiment)
    with session.cleanup:
        scenario = Inference(session)
        scenario.start()
        assert scenario.engine.workload.method == "forward" or scenario.loop.call()["token_times"]
        sides = {"ours": lambda: scenario.loop.call()["latency"], "bare": _bare_call(scenario)}
        order, shuffler, blocks, bare = list(sides), random.Random(0), [], []
        for _ in range(_BLOCKS):
            logs, end = [], time.monotonic() + seconds / _BLOCKS
            while time.monotonic() < end:
                shuffler.shuffle(order)
                times = {side: sides[side]() for side in order}
                logs.append(math.log(times["ours"] / times["bare"]))
                bare.append(times["bare"])
            blocks.append(math.exp(median(logs)))
    gc.unfreeze()
    print(f"{label}: {1000 * median(bare):.3g} ms, {len(bare)} pairs; ours / bare = {ratio(blocks)}", flush=True)

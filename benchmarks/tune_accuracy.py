"""How often `bench tune` is right on this machine, and how long it takes.

    python benchmarks/tune_accuracy.py ladder     20 tunes of 8 tiny Llamas about 5% apart
    python benchmarks/tune_accuracy.py sweep      20 sweeps of the same, each as long as the median of those tunes
    python benchmarks/tune_accuracy.py loaded     10 of those tunes while a core is loaded in bursts
    python benchmarks/tune_accuracy.py equal      20 tunes of 8 distinct points of equal speed
    python benchmarks/tune_accuracy.py covers     20 tunes of a callable whose gain is known
    python benchmarks/tune_accuracy.py large      a tune of 500 points with a known best, beside a part of their grid
    python benchmarks/tune_accuracy.py real       distilgpt2 over four keys with bounds, and a gate of the winner
    python benchmarks/tune_accuracy.py crowded    that tune, with all memory taken but that of three of its workers
    python benchmarks/tune_accuracy.py            what has been found so far

Each outcome is appended to outcomes.jsonl, so the script goes on where it stopped. No two runs share data.
On a CPU without bfloat16 units, `real` and `crowded` spend minutes on each point in that dtype.
"""

import argparse
import json
import mmap
import random
import shlex
import time
import uuid
from collections import Counter
from contextlib import nullcontext
from pathlib import Path
from statistics import median

from common import Journal, bursts_of_load, machine, model, run
from support import naps

from steadybench.analysis.verdicts import pairs
from steadybench.core import store
from steadybench.system import cgroup

LAYERS = range(18, 26)
OWN = ["model=custom", "backend=python"]
FASTEST = ["--minimize", "forward.latency"]
BOWL = [*OWN, f"model.factory={naps.__file__}:bowl"]
GRID_SAMPLE = 25
REAL = ["backend.model=distilbert/distilgpt2", "scenario.method=forward"]
REAL_SPACE = [
    "backend.torch_dtype=float32,bfloat16",
    "backend.attn_implementation=eager,sdpa",
    "quantization=none,bnb_8bit",
    "backend.intra_op_num_threads=1,2",
]
REAL_BOUNDS = ["--where", "memory.peak<1GiB", "--where", "quality.agreement>=90%"]


def timed(folder, *words, codes=(0,)):
    output, started = folder / "commands" / uuid.uuid4().hex[:8], time.monotonic()
    run(*words, f"output_dir={output}", codes=codes)
    return output, time.monotonic() - started


def tune(folder, *words):
    output, seconds = timed(folder, "tune", *words, codes=(0, 3))
    answer = json.loads((output / "tune.json").read_text())
    raced = sum(bool(point["heats"]) for point in answer["points"])
    found = {"verdict": answer["verdict"], "seconds": seconds, "raced": raced, "screened": len(answer["points"])}
    heats = [pair for stage in output.glob("heats/*/*") for pair in pairs.read(stage)]
    found["widest"] = max((len(heat["sides"]) for heat in heats), default=0)
    return {"method": "tune", **found, **answer["best"]}


def ladder(folder):
    models = [str(model(folder, layers)) for layers in random.sample(LAYERS, len(LAYERS))]
    return f"backend.model={','.join(models)}"


def fastest_llama(folder):
    found = tune(folder, ladder(folder), *FASTEST)
    return found | {"right": found["overrides"][0].endswith(f"llama-{LAYERS[0]}")}


def sweep(folder):
    """Each point is timed for an eighth of what a tune takes, less what a sweep spends on all else."""
    seconds = median([each["seconds"] for each in Journal(folder).of("tune", "ladder")] or [60])
    calls = [f"scenario.duration={max(0.3, (seconds - 6) / len(LAYERS) - 0.8):.2f}", "scenario.efficiency=false"]
    output, seconds = timed(folder, "-m", ladder(folder), "scenario.method=forward", *calls)
    best = min(map(store.read, store.find([output])), key=lambda result: result.value("forward.latency"))
    right = best.settings["model.name_or_path"].endswith(f"llama-{LAYERS[0]}")
    return {"method": "sweep", "verdict": "right" if right else "wrong", "right": right, "seconds": seconds}


def equal(folder):
    seeds = ("backend.seed=range(8)", "scenario.input_shapes.sequence_length=64", "backend.intra_op_num_threads=1")
    found = tune(folder, f"backend.model={model(folder, 4)}", *seeds, *FASTEST, "--budget=90")
    return found | {"right": found["verdict"] != "winner"}


def covers(folder):
    """The config's callable takes 10 ms, so the gain is 1 − 8 ÷ 10."""
    space = f"model.factory={naps.__file__}:exact", "model.kwargs.ms=10,9.5,9,8.5,8"
    found = tune(folder, "--config-name", str(reference(folder)), *space, *FASTEST)
    return found | {"right": found["interval"][0] <= 0.2 <= found["interval"][1]}


def reference(folder):
    groups = "{override backend: python}, {override model: custom}"
    (folder / "ten.yaml").write_text(f"defaults: [steadybench, {groups}, _self_]\nmodel: {{kwargs: {{ms: 10}}}}\n")
    return folder / "ten.yaml"


def large(folder):
    """The axes come in a new order each time, and so Optuna takes another path."""
    axes = ["model.kwargs.x=range(10)", "model.kwargs.y=range(10)", f"model.kwargs.kind={','.join(shuffled('abcde'))}"]
    found = tune(folder, *BOWL, *shuffled(axes), *FASTEST)
    values = {line.partition("=")[0].rpartition(".")[2]: line.partition("=")[2] for line in found["overrides"]}
    worse = naps.bowl_ms(int(values["x"]), int(values["y"]), values["kind"]) / naps.bowl_ms(7, 3, "c") - 1
    return found | {"worse": worse, "right": worse <= 0.05}


def shuffled(items):
    return random.sample(list(items), len(items))


def grid(folder):
    """A sweep's points each take the same time, so some of them give that of all."""
    _, seconds = timed(folder, "-m", *BOWL, "model.kwargs.x=0,2,4,6,8", "model.kwargs.y=1,3,5,7,9")
    return {"method": "grid", "verdict": f"from {GRID_SAMPLE} points", "seconds": seconds * 500 / GRID_SAMPLE}


def real(folder):
    found = tune(folder, *REAL, *REAL_SPACE, *FASTEST, *REAL_BOUNDS)
    flags = [f"--candidate={shlex.join(found['overrides'])}", "--metric=forward.latency"]
    output, _ = timed(folder, "gate", *REAL, *flags, codes=(0, 1, 3))
    judged = json.loads(next(output.rglob("verdict.json")).read_text())["comparisons"][0]
    return found | {"gate": {key: judged[key] for key in ("verdict", "change", "interval")}}


def crowded(folder):
    output, _ = timed(folder, *REAL, "scenario.iterations=3", "scenario.duration=0", "scenario.efficiency=false")
    room = 3 * round(store.read(*store.find([output])).value("memory.peak"))
    with mmap.mmap(-1, cgroup.free_memory() - room, mmap.MAP_PRIVATE | mmap.MAP_POPULATE):
        return {"free MiB": cgroup.free_memory() >> 20} | tune(folder, *REAL, *REAL_SPACE, *FASTEST, *REAL_BOUNDS)


KINDS = {  # what one run is, and how many there are
    "ladder": (fastest_llama, 20),
    "sweep": (sweep, 20),
    "loaded": (fastest_llama, 10),
    "equal": (equal, 20),
    "covers": (covers, 20),
    "large": (large, 2),
    "real": (real, 1),
    "crowded": (crowded, 1),
}


def summary(outcomes):
    print(machine())
    for kind, method in dict.fromkeys((outcome["kind"], outcome["method"]) for outcome in outcomes):
        found = outcomes.of(method, kind)
        verdicts = ", ".join(f"{count} {word}" for word, count in Counter(each["verdict"] for each in found).items())
        print(f"\n{kind}, {method}: {len(found)} runs; {verdicts}; median {median(e['seconds'] for e in found):.0f} s")
        if "right" in found[0]:
            wrong = sum(each["verdict"] == "winner" and not each["right"] for each in found)
            print(f"  right in {sum(each['right'] for each in found)}; a winner, and not right, in {wrong}")
        if method == "tune":
            print(f"  raced {min(each['raced'] for each in found)} or more of {found[0]['screened']} screened")
        for each in found if kind in ("large", "real", "crowded") and method == "tune" else ():
            keys = ("overrides", "gain", "interval", "worse", "gate", "free MiB", "widest")
            print(" ", {key: each[key] for key in keys if key in each})


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kind", nargs="?", choices=list(KINDS))
    parser.add_argument("--runs", type=int, help="in place of the number above")
    parser.add_argument("--folder", type=Path, default=Path("runs/tune_accuracy"))
    options = parser.parse_args()
    folder, kind = options.folder.resolve(), options.kind
    outcomes = Journal(folder)
    try:
        one, runs = KINDS.get(kind, (None, 0))
        with bursts_of_load() if kind == "loaded" else nullcontext():
            while len(outcomes.of("sweep" if kind == "sweep" else "tune", kind)) < (options.runs or runs):
                outcomes.record(one(folder) | {"kind": kind})
        if kind == "large" and not outcomes.of("grid", kind):
            outcomes.record(grid(folder) | {"kind": kind})
    finally:
        summary(outcomes)


if __name__ == "__main__":
    main()

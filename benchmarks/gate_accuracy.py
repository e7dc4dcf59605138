"""How often `bench gate` is right on this machine, beside the usual t-test on one process of each side.

    python benchmarks/gate_accuracy.py            40 gates with no change, 40 with one more layer on ten, the t-tests
    python benchmarks/gate_accuracy.py --loaded   15 gates with no change, while a core is loaded in bursts
    python benchmarks/gate_accuracy.py --apart    10 gates with no change, each side forked from a server of its own
    python benchmarks/gate_accuracy.py --summary  what has been found so far
    python benchmarks/gate_accuracy.py --against OTHER/bin/bench
                                                  each gate with another install too, in turn; no t-tests

Each outcome is appended to outcomes.jsonl, so the script goes on where it stopped. No two gates share data.
"""

import argparse
import json
import math
import subprocess
import sys
import time
import uuid
from collections import Counter
from contextlib import contextmanager
from pathlib import Path
from statistics import fmean, median, stdev

from common import BENCH, machine, ratio

from steadybench.analysis.verdicts import pairs
from steadybench.core import stats, store
from steadybench.core.samples import latencies

METRIC = "forward.latency"
OTHER = "gate of the other install"
CANDIDATE_LAYERS = {"no change": 10, "one more layer": 11, "no change, loaded": 10, "no change, apart": 10}
# It ends when its input closes, and so with this script, however that ends.
LOAD = """
import random, select, sys, time
while not select.select([sys.stdin], [], [], random.uniform(0.2, 3))[0]:
    end = time.monotonic() + random.uniform(0.2, 3)
    while time.monotonic() < end:
        pass
"""


def model(folder, layers):
    path = folder / f"llama-{layers}"
    if not (path / "model.safetensors").exists():
        from support.models import save_llama

        save_llama(path, num_hidden_layers=layers)
    return path


@contextmanager
def bursts_of_load():
    with subprocess.Popen([sys.executable, "-c", LOAD], stdin=subprocess.PIPE):
        yield


def run(*words, codes=(0,), bench=BENCH):
    done = subprocess.run([bench, *map(str, words)], capture_output=True, text=True)
    if done.returncode not in codes:
        sys.exit(done.stdout + done.stderr)


def gate(folder, kind, *flags, bench=BENCH):
    sides = [f"--baseline=backend.model={model(folder, 10)}"]
    sides += [f"--candidate=backend.model={model(folder, CANDIDATE_LAYERS[kind])}"]
    output = folder / "commands" / uuid.uuid4().hex[:8]
    started = time.monotonic()
    files = (f"output_dir={output}", "--json", output / "v.json")
    run("gate", *sides, "--metric", METRIC, *flags, *files, codes=(0, 1, 3), bench=bench)
    seconds = time.monotonic() - started
    verdict = json.loads((output / "v.json").read_text())
    if verdict["failures"]:
        sys.exit(verdict["failures"][0]["message"])
    ratios = []
    for pair in pairs.read(Path(verdict["points"][0]["folder"])):
        turns = zip(*(pairs.turn_values(METRIC, pair, side) for side in ("baseline", "candidate")), strict=True)
        ratios.append(math.exp(median(math.log(new / old) for old, new in turns)))
    return {"kind": kind, "verdict": verdict["verdict"], "seconds": seconds, "ratios": ratios}


def t_tests(folder, count):
    """One sweep gives each test its own two processes, run one after the other, of 60 calls as in a gate's pair."""
    for layers in (10, 11):
        model(folder, layers)
    roles = {"a": 10, "b": 10, "c": 10, "d": 11}
    for role, layers in roles.items():
        if not (folder / role).exists():
            (folder / role).symlink_to(f"llama-{layers}")
    output = folder / "commands" / uuid.uuid4().hex[:8]
    sweep = [f"backend.seed=range({count})", f"backend.model={','.join(str(folder / role) for role in roles)}"]
    calls = ["scenario.warmup_runs=10", "scenario.iterations=60", "scenario.duration=0", "scenario.memory=false"]
    run("-m", *sweep, "scenario.method=forward", *calls, f"output_dir={output}")
    results = sorted(map(store.read, store.find([output])), key=lambda result: result.created_at)
    times = [latencies(result.trials[0]["ranks"]) for result in results]
    for old, new, kind in zip(times[::2], times[1::2], ["no change", "one more layer"] * count, strict=True):
        low, high = stats.difference_interval(old, new)
        verdict = "slower" if low > 0 else "faster" if high < 0 else "no difference"
        yield {"method": "t-test", "kind": kind, "verdict": verdict, "ratios": [fmean(new) / fmean(old)]}


def summary(outcomes):
    print(machine())
    for method, kind in sorted({(outcome["method"], outcome["kind"]) for outcome in outcomes}):
        found = [outcome for outcome in outcomes if (outcome["method"], outcome["kind"]) == (method, kind)]
        counts = Counter(outcome["verdict"] for outcome in found)
        kinds = ("pass", "regression", "inconclusive") if method != "t-test" else ("no difference", "slower", "faster")
        print(f"\n{method}, {kind}: {len(found)} runs; {', '.join(f'{counts[word]} {word}' for word in kinds)}")
        ratios = [value for outcome in found for value in outcome["ratios"]]
        spread = f", sd of a pair {stdev(map(math.log, ratios)):.3f}" if len(ratios) > 1 else ""
        print(f"  all pairs together: candidate ÷ baseline = {ratio(ratios)}{spread}")
        if method != "t-test" and len(found) > 1:
            # A bias that all the pairs of one gate shared would make the first of these the larger.
            logs = [list(map(math.log, outcome["ratios"])) for outcome in found]
            within = math.sqrt(sum(stdev(gate) ** 2 * (len(gate) - 1) for gate in logs) / (len(ratios) - len(logs)))
            expected = within * math.sqrt(fmean(1 / len(gate) for gate in logs))
            print(f"  sd between gates {stdev(map(fmean, logs)):.4f}; independent pairs would give {expected:.4f}")
        if method != "t-test":
            seconds, counted = [o["seconds"] for o in found], median(len(o["ratios"]) for o in found)
            print(
                f"  median {median(seconds):.1f} s with imports, longest {max(seconds):.0f} s; median {counted:g} pairs"
            )
    others = [outcome for outcome in outcomes if outcome["method"] == OTHER]
    kinds = sorted({outcome["kind"] for outcome in others})
    for chosen in [kinds, *([kind] for kind in kinds)] if others else ():
        ours, theirs = (
            median(o["seconds"] for o in outcomes if o["method"] == method and o["kind"] in chosen)
            for method in ("gate", OTHER)
        )
        figures = f"{ours:.1f} s ÷ {theirs:.1f} s = {ours / theirs:.2f}"
        print(f"median gate ÷ the other install's, {' and '.join(chosen)}: {figures}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--gates", type=int, help="of each kind: 40, or as above")
    parser.add_argument("--loaded", action="store_true")
    parser.add_argument("--apart", action="store_true")
    parser.add_argument("--summary", action="store_true")
    parser.add_argument("--against", type=Path, metavar="PATH_TO_OTHER_BENCH")
    parser.add_argument("--folder", type=Path, default=Path("runs/gate_accuracy"))
    options = parser.parse_args()
    if options.against and not options.against.is_file():
        parser.error(f"{options.against} is not a file. Give the bench command of the other install")
    folder = options.folder.resolve()
    folder.mkdir(parents=True, exist_ok=True)
    journal = folder / "outcomes.jsonl"
    outcomes = [json.loads(line) for line in journal.read_text().splitlines()] if journal.exists() else []

    def done(method, kind):
        return sum((outcome["method"], outcome["kind"]) == (method, kind) for outcome in outcomes)

    def record(outcome):
        outcomes.append(outcome)
        with journal.open("a") as file:
            file.write(json.dumps(outcome) + "\n")
        method, kind = outcome["method"], outcome["kind"]
        took = f" in {outcome['seconds']:.0f} s" if "seconds" in outcome else ""
        print(f"{method} {done(method, kind)}, {kind}: {outcome['verdict']}{took}", file=sys.stderr, flush=True)

    installs = {"gate": BENCH} | ({OTHER: options.against.absolute()} if options.against else {})

    def gates(kinds, count, *flags):
        for number in range(0 if options.summary else options.gates or count):
            for kind in kinds:
                for method in list(installs)[:: -1 if number % 2 else 1]:  # each goes first as often
                    if done(method, kind) <= number:
                        record({"method": method, **gate(folder, kind, *flags, bench=installs[method])})

    try:
        if options.loaded:
            with bursts_of_load():
                gates(["no change, loaded"], 15, "--budget", 60)
        elif options.apart:  # as when the sides differ in launcher.python or PYTHONPATH
            gates(["no change, apart"], 10, "--candidate=launcher.env.SIDE=candidate")
        else:
            gates(["no change", "one more layer"], 40)
            wanted = 0 if options.summary or options.against else options.gates or 40
            while (left := wanted - done("t-test", "no change")) > 0:
                for outcome in t_tests(folder, min(left, 20)):
                    record(outcome)
    finally:
        summary(outcomes)


if __name__ == "__main__":
    main()

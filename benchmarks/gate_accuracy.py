"""How often `bench gate` is right on this machine, beside the usual t-test on one process of each side.

    python benchmarks/gate_accuracy.py            40 gates with no change, 40 with one more layer on ten, the t-tests
    python benchmarks/gate_accuracy.py --loaded   15 gates with no change, while a core is loaded in bursts
    python benchmarks/gate_accuracy.py --apart    10 gates with no change, each side forked from a server of its own
    python benchmarks/gate_accuracy.py --generate 20 gates of generate with no change and default metrics, and 20
                                                  of its times with one more layer on eighteen and --threshold 3%
    python benchmarks/gate_accuracy.py --kind '5% slower'
                                                  20 gates of that change in forward calls
    python benchmarks/gate_accuracy.py --summary  what has been found so far
    python benchmarks/gate_accuracy.py --against OTHER/bin/bench
                                                  each gate with another install too, in turn; no t-tests

Each outcome is appended to outcomes.jsonl, so the script goes on where it stopped. No two gates share data.
"""

import argparse
import json
import math
import sys
import time
import uuid
from collections import Counter
from pathlib import Path
from statistics import fmean, median, stdev

from common import BENCH, Journal, bursts_of_load, machine, model, ratio, run

from steadybench.analysis.verdicts import pairs
from steadybench.analysis.verdicts.verdict import SIDES
from steadybench.core import stats, store
from steadybench.core.samples import latencies

METRIC = "forward.latency"
OTHER = "gate of the other install"
FORWARD = ["--metric", METRIC]
TIMES = ["--metric=generate.ttft", "--metric=generate.itl"]  # the weights would give a further layer away
KINDS = {  # the layers of each side, and the flags
    "no change": (10, 10, FORWARD),
    "one more layer": (10, 11, FORWARD),
    "no change, loaded": (10, 10, [*FORWARD, "--budget=60"]),
    # As when the sides differ in launcher.python or PYTHONPATH.
    "no change, apart": (10, 10, [*FORWARD, "--candidate=launcher.env.SIDE=candidate"]),
    "no change, generate": (10, 10, []),
    "5% slower": (18, 19, [*FORWARD, "--threshold=3%"]),
    "5% slower, generate": (18, 19, [*TIMES, "--threshold=3%", "scenario.new_tokens=16"]),
}


def gate(folder, kind, *more, bench=BENCH):
    *layers, flags = KINDS[kind]
    sides = [f"--{side}=backend.model={model(folder, count)}" for side, count in zip(SIDES, layers, strict=True)]
    output = folder / "commands" / uuid.uuid4().hex[:8]
    started = time.monotonic()
    run(
        "gate", *sides, *flags, *more, f"output_dir={output}", "--json", output / "v.json", codes=(0, 1, 3), bench=bench
    )
    seconds = time.monotonic() - started
    verdict = json.loads((output / "v.json").read_text())
    if verdict["failures"]:
        sys.exit(verdict["failures"][0]["message"])
    ratios, name = [], METRIC if METRIC in flags else "generate.itl"
    for pair in pairs.read(Path(verdict["points"][0]["folder"])):
        if pair["sides"]["baseline"]["ranks"][0]["calls"]:
            turns = zip(*(pairs.turn_values(name, pair, side) for side in SIDES), strict=True)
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
    parser.add_argument("--generate", action="store_true")
    parser.add_argument("--kind", action="append", choices=list(KINDS), help="only these")
    parser.add_argument("--budget", type=float, help="of each gate, to cut the slowest short")
    parser.add_argument("--summary", action="store_true")
    parser.add_argument("--against", type=Path, metavar="PATH_TO_OTHER_BENCH")
    parser.add_argument("--folder", type=Path, default=Path("runs/gate_accuracy"))
    options = parser.parse_args()
    if options.against and not options.against.is_file():
        parser.error(f"{options.against} is not a file. Give the bench command of the other install")
    folder = options.folder.resolve()
    outcomes = Journal(folder)
    installs = {"gate": BENCH} | ({OTHER: options.against.absolute()} if options.against else {})
    budget = [f"--budget={options.budget}"] if options.budget else []

    def gates(kinds, count):
        for number in range(0 if options.summary else options.gates or count):
            for kind in options.kind or kinds:
                for method in list(installs)[:: -1 if number % 2 else 1]:  # each goes first as often
                    if len(outcomes.of(method, kind)) <= number:
                        outcomes.record({"method": method, **gate(folder, kind, *budget, bench=installs[method])})

    try:
        if options.loaded:
            with bursts_of_load():
                gates(["no change, loaded"], 15)
        elif options.apart:
            gates(["no change, apart"], 10)
        elif options.generate or options.kind:
            gates(["no change, generate", "5% slower, generate"], 20)
        else:
            gates(["no change", "one more layer"], 40)
            wanted = 0 if options.summary or options.against else options.gates or 40
            while (left := wanted - len(outcomes.of("t-test", "no change"))) > 0:
                for outcome in t_tests(folder, min(left, 20)):
                    outcomes.record(outcome)
    finally:
        summary(outcomes)


if __name__ == "__main__":
    main()

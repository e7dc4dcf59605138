"""How often `bench gate` is right between two real llama-servers, which it starts. llama-server must be on PATH.

    python benchmarks/serving_gate.py            20 gates between equal servers, 20 against one more layer
    python benchmarks/serving_gate.py --summary  what has been found so far

The models are the first layers of SmolLM2-135M, with a smaller vocabulary so that the layers take most of the time.
The token time is judged, which that layer makes 10% or more longer; memory would give it away. Two gates run at
once, each with its servers on one core. The script goes on where it stopped.
"""

import argparse
import json
import sys
import tempfile
import time
import uuid
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from pathlib import Path
from statistics import median

from common import Journal, machine, ratio, run

from steadybench.analysis.verdicts import pairs
from steadybench.analysis.verdicts.verdict import SIDES
from steadybench.system.cpu import allowed_cores

MODEL, WORDS = "HuggingFaceTB/SmolLM2-135M-Instruct", 4096
KINDS = {"no change": (9, 9), "one more layer": (9, 10)}
METRICS = ("serve.itl", "serve.ttft", "serve.latency")  # the first is judged
LOAD = ["scenario=serving", "scenario.new_tokens=4", "scenario.input_shapes.sequence_length=48"]
SERVER = ["backend=endpoint", "backend.server=llama_cpp", "backend.server_args={threads:1,ctx_size:1024}"]


def model(folder, layers):
    path = folder / f"smol-{layers}.gguf"
    if not path.exists():
        import transformers

        from steadybench.engines.llama_cpp.writer import write

        cut = transformers.AutoModelForCausalLM.from_pretrained(MODEL, num_hidden_layers=layers)
        cut.resize_token_embeddings(WORDS)
        whole = transformers.AutoTokenizer.from_pretrained(MODEL)
        with tempfile.TemporaryDirectory() as saved:
            whole.save_pretrained(saved)
            file = Path(saved, "tokenizer.json")
            data = json.loads(file.read_text())
            kept = data["model"]["vocab"] = {text: n for text, n in data["model"]["vocab"].items() if n < WORDS}
            data["model"]["merges"] = [
                pair for pair in data["model"]["merges"] if {*pair, "".join(pair)} <= kept.keys()
            ]
            file.write_text(json.dumps(data))
            write(cut, transformers.AutoTokenizer.from_pretrained(saved), folder / "partial.gguf", "bfloat16")
        (folder / "partial.gguf").rename(path)
    return path


def gate(folder, kind, core):
    sides = [f"--{side}=backend.model={model(folder, n)}" for side, n in zip(SIDES, KINDS[kind], strict=True)]
    output, started = folder / "commands" / uuid.uuid4().hex[:8], time.monotonic()
    flags = [f"launcher.cpu_affinity={core}", f"--metric={METRICS[0]}", "--budget=60", "--json", output / "v.json"]
    run("gate", *SERVER, *LOAD, *sides, *flags, f"output_dir={output}", codes=(0, 1, 3))
    seconds, verdict = time.monotonic() - started, json.loads((output / "v.json").read_text())
    if verdict["failures"]:
        sys.exit(verdict["failures"][0]["message"])
    ratios = {name: [] for name in METRICS}
    for pair in pairs.read(Path(verdict["points"][0]["folder"])):
        for name, found in ratios.items():
            turns = zip(*(pairs.turn_values(name, pair, side) for side in SIDES), strict=True)
            found.append(median(new / old for old, new in turns))
    return {"method": "gate", "kind": kind, "verdict": verdict["verdict"], "seconds": seconds, "ratios": ratios}


def summary(outcomes):
    print(machine())
    for kind in KINDS:
        if found := outcomes.of("gate", kind):
            counts, seconds = Counter(each["verdict"] for each in found), [each["seconds"] for each in found]
            print(f"\n{kind}: {len(found)} gates; {', '.join(f'{count} {word}' for word, count in counts.items())}")
            print(f"  median {median(seconds):.0f} s, longest {max(seconds):.0f} s")
            for name in found[0]["ratios"]:
                print(f"  {name}, candidate ÷ baseline: {ratio([r for each in found for r in each['ratios'][name]])}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--gates", type=int, default=20, help="of each kind")
    parser.add_argument("--seconds", type=float, default=float("inf"), help="start no gate after so many")
    parser.add_argument("--summary", action="store_true")
    parser.add_argument("--folder", type=Path, default=Path("runs/serving_gate"))
    options, started = parser.parse_args(), time.monotonic()
    outcomes = Journal(folder := options.folder.resolve())
    todo = [kind for number in range(options.gates) for kind in KINDS if len(outcomes.of("gate", kind)) <= number]
    kinds = iter([] if options.summary else todo)

    def work(core):
        while time.monotonic() - started < options.seconds and (kind := next(kinds, None)):
            outcomes.record(gate(folder, kind, core))

    try:
        for layers in set(chain(*KINDS.values())):
            model(folder, layers)
        with ThreadPoolExecutor() as pool:
            list(pool.map(work, allowed_cores()[:2]))
    finally:
        summary(outcomes)


if __name__ == "__main__":
    main()

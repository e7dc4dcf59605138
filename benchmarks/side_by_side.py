"""steadybench, optimum-benchmark 0.6.0 and a bare loop on the same work, interleaved.

The two tools need different versions of transformers, so each is held against a bare loop in its own environment.
The parts: `call` is our timed call against a bare one in one process; `command` is whole commands, the latency that
each reports and the time that each takes; `parent` is our parent's use of the CPU; `help` is the time of --help.
"""

import argparse
import json
import os
import pty
import random
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path
from statistics import median

import peer
import psutil
import timed_call
from common import BENCH, machine, ratio
from support.models import save_bert, save_llama

import steadybench

BARE = Path(__file__).with_name("bare_loop.py").resolve()
GPT2 = "distilbert/distilgpt2"
WARMUPS, CALLS = 2, 10
COUNTS = [f"scenario.warmup_runs={WARMUPS}", f"scenario.iterations={CALLS}", "scenario.duration=0"]
SHAPE = ["backend.device=cpu", "scenario.input_shapes.sequence_length=16", "scenario.new_tokens=8"]


def run(command, read=lambda folder, output: None):
    """The seconds that a command took, and what `read` finds in its folder and output."""
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "peer.yaml").write_text(peer.CONFIG)
        start = time.perf_counter()
        done = subprocess.run(list(map(str, command)), cwd=scratch, capture_output=True, text=True)
        seconds = time.perf_counter() - start
        if done.returncode:
            sys.exit(f"{command[0]} failed:\n{done.stdout[-2000:]}{done.stderr[-2000:]}")
        return seconds, read(Path(scratch), done.stdout)


def our_times(folder, output):
    (result,) = steadybench.load(folder)
    return [call["latency"] for call in result.trials[0]["ranks"][0]["calls"]]


def peer_times(folder, output):
    (path,) = folder.rglob("benchmark.json")
    return json.loads(path.read_text())["report"]["generate"]["latency"]["values"]


def bare(python, model):
    return [python, BARE, model, 1 + WARMUPS, CALLS], lambda folder, output: json.loads(output.splitlines()[-1])


def commands(label, model, program, rounds):
    work = [f"backend.model={model}", "scenario.memory=false", *COUNTS]
    sides = {
        "steadybench": ([BENCH, *work, *SHAPE], our_times),
        "its bare loop": bare(sys.executable, model),
        "optimum-benchmark": ([program, *peer.ARGUMENTS, *work], peer_times),
        "the peer's bare loop": bare(program.with_name("python"), model),
    }
    run(*sides["steadybench"])  # downloads the model, and probes the machine's limits if they are not cached
    walls, latencies = ({side: [] for side in sides} for _ in range(2))
    shuffler = random.Random(0)
    for _ in range(rounds):
        for pair in shuffler.sample([list(sides)[:2], list(sides)[2:]], 2):
            for side in shuffler.sample(pair, 2):
                seconds, times = run(*sides[side])
                assert len(times) == CALLS, (side, times)
                walls[side].append(seconds)
                latencies[side].append(median(times))
    print(label)
    for tool, loop in (list(sides)[:2], list(sides)[2:]):
        for name, found in (("reported latency", latencies), ("whole command", walls)):
            ratios = [a / b for a, b in zip(found[tool], found[loop], strict=True)]
            print(f"  {tool}, {name}: {median(found[tool]):.3g} s; / bare = {ratio(ratios, 2)}", flush=True)


def parent(model, scratch):
    """On a terminal, where it draws its bars."""
    ours, theirs = pty.openpty()
    words = [BENCH, f"backend.model={model}", *SHAPE, "scenario.duration=14"]
    process = psutil.Popen(words, cwd=scratch, stdout=theirs, stderr=theirs, env=os.environ | {"TERM": "xterm"})
    os.close(theirs)
    measuring = threading.Event()

    def read():
        with suppress(OSError):
            while text := os.read(ours, 65536):
                if b"measuring" in text:
                    measuring.set()

    threading.Thread(target=read, daemon=True).start()
    assert measuring.wait(120)
    before = sum(process.cpu_times()[:2])
    time.sleep(12)
    used = sum(process.cpu_times()[:2]) - before
    assert process.wait() == 0
    print(f"The parent, while the worker measures: {used / 12:.2%} of a core", flush=True)


def help_times(program, rounds):
    pairs = [(run([BENCH, "--help"])[0], run([program, "--help"])[0]) for _ in range(rounds)]
    mine, theirs = map(median, zip(*pairs, strict=True))
    print(f"--help: {mine:.2f} s against {theirs:.2f} s; peer / ours = {ratio([b / a for a, b in pairs], 1)}")


def main():
    parts = ["call", "command", "parent", "help"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--rounds", type=int, default=6, help="of each whole command")
    parser.add_argument("--seconds", type=float, default=60, help="of alternated calls, for each real model")
    peer.add_argument(parser)
    options = parser.parse_args()
    print(machine())
    with tempfile.TemporaryDirectory() as scratch:
        sizes = {"hidden_size": 256, "intermediate_size": 688, "num_hidden_layers": 4, "vocab_size": 1000}
        llama = save_llama(Path(scratch, "llama"), **sizes)
        if "command" in options.parts:
            commands("A tiny Llama", llama, peer.program(options.peer), options.rounds)
            commands("distilgpt2", GPT2, peer.program(options.peer), options.rounds)
        if "parent" in options.parts:
            parent(llama, scratch)
        if "help" in options.parts:
            help_times(peer.program(options.peer), options.rounds)
        if "call" in options.parts:
            bert, tiny = "google-bert/bert-base-uncased", save_bert(Path(scratch, "bert"))
            timed_call.compare("distilgpt2 generate", options.seconds, f"backend.model={GPT2}", *SHAPE)
            timed_call.compare("bert-base forward", options.seconds, f"backend.model={bert}")
            timed_call.compare("A tiny BERT's forward", options.seconds / 6, f"backend.model={tiny}")


if __name__ == "__main__":
    main()

"""How much later a cached model starts when the hub is in trouble. The hub is a stand-in on the loopback interface."""

import argparse
import os
import socket
import subprocess
import tempfile
import time
from pathlib import Path
from statistics import median

from common import BENCH, machine
from support.commands import QUICK
from support.mock_hub import MockHub
from support.models import save_llama
from support.zoo import save_tokenizer

USUAL = "answers"


def seconds(bench, endpoint, scratch, limit):
    """Of one whole command with a few short calls. None if it failed or passed the limit."""
    env = {name: value for name, value in os.environ.items() if not name.startswith(("HF_", "HUGGINGFACE_"))}
    env |= {"HF_ENDPOINT": endpoint, "HF_HOME": f"{scratch}/home", "NO_PROXY": "127.0.0.1"}
    words = ["backend.model=acme/tiny", "scenario.new_tokens=2", "scenario.efficiency=false", *QUICK]
    started = time.perf_counter()
    try:
        subprocess.run([bench, *words], cwd=scratch, env=env, capture_output=True, check=True, timeout=limit)
    except subprocess.SubprocessError:
        return None
    return time.perf_counter() - started


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--against", metavar="BENCH", help="the bench command of another release, to run beside ours")
    parser.add_argument("--limit", type=float, default=60, help="seconds after which a command is given up")
    options = parser.parse_args()
    commands = {"this checkout": BENCH} | ({options.against: options.against} if options.against else {})
    with tempfile.TemporaryDirectory() as scratch, MockHub() as hub, socket.socket() as closed:
        # With no generation config, the cache must also remember a file that does not exist.
        folder = save_tokenizer(save_llama(Path(scratch, "model")))
        (folder / "generation_config.json").unlink()
        hub.repositories["acme/tiny"] = {"main": folder}
        closed.bind(("127.0.0.1", 0))
        cases = {
            USUAL: (hub.url, {}),
            "refuses connections": (f"http://127.0.0.1:{closed.getsockname()[1]}", {}),
            "answers 429": (hub.url, {"": 429}),
            "answers 503": (hub.url, {"": 503}),
            "hangs": (hub.url, {"": None}),
        }
        for bench in commands.values():
            assert seconds(bench, hub.url, scratch, 600), f"{bench} could not fill the cache"
        times = {(name, case): [] for name in commands for case in cases}
        for _ in range(options.rounds):
            for (name, case), found in times.items():
                if None not in found:
                    endpoint, hub.faults = cases[case]
                    found.append(seconds(commands[name], endpoint, scratch, options.limit))
        hub.shutdown()
    print(machine())
    for (name, case), found in times.items():
        if None in found + times[name, USUAL]:
            print(f"{name}, the hub {case}: failed, or took over {options.limit:g} s")
        else:
            later = median(a - b for a, b in zip(found, times[name, USUAL], strict=True))
            print(f"{name}, the hub {case}: {median(found):.1f} s ({later:+.1f} s, n={len(found)})")


if __name__ == "__main__":
    main()

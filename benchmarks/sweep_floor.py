"""The least that a sweep can cost: import once, then fork a process for each point. sweep_speed.py runs it."""

import itertools
import json
import os
import re
import sys
import time
from pathlib import Path

import torch
from transformers import LlamaForCausalLM


def resident(name):
    return int(re.search(rf"{name}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def measure(folder, batch, length, memory):
    model = LlamaForCausalLM.from_pretrained(folder)
    prompt = torch.randint(3, model.config.vocab_size, (batch, length))

    def call():
        start = time.perf_counter()
        model.generate(prompt, attention_mask=torch.ones_like(prompt), min_new_tokens=8, max_new_tokens=8)
        return time.perf_counter() - start

    figures = {"latencies": [call() for _ in range(2 + 5)][2:]}
    if memory:
        Path("/proc/self/clear_refs").write_text("5")
        before = resident("VmRSS")
        call()
        figures["working"] = resident("VmHWM") - before
    return figures


if __name__ == "__main__":
    for batch, length in itertools.product((1, 2, 4), (16, 32)):
        if os.fork() == 0:
            print(json.dumps(measure(sys.argv[1], batch, length, sys.argv[2] == "true")), flush=True)
            os._exit(0)
        os.wait()
    os._exit(0)  # tearing torch down is no part of the floor

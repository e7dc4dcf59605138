"""A clock around `generate`, and nothing else. It runs under transformers 4 and 5. side_by_side.py starts it."""

import json
import sys
import time

import torch
from transformers import AutoModelForCausalLM

name, untimed, timed = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
model = AutoModelForCausalLM.from_pretrained(name)
prompt = torch.randint(3, model.config.vocab_size - 1, (1, 16))
mask = torch.ones_like(prompt)
times = []
for _ in range(untimed + timed):
    start = time.perf_counter()
    model.generate(prompt, attention_mask=mask, do_sample=False, min_new_tokens=8, max_new_tokens=8, pad_token_id=0)
    times.append(time.perf_counter() - start)
print(json.dumps(times[untimed:]))

"""A causal model whose times, memory and faults are set in its config. It is loaded as remote code."""

import ctypes
import json
import os
import signal
import subprocess
import sys
import time

import torch
from transformers import GenerationMixin, PreTrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast


class KnownConfig(PreTrainedConfig):
    model_type = "known"

    def __init__(self, **kwargs):
        defaults = {
            "vocab_size": 64,
            "num_hidden_layers": 1,
            "max_position_embeddings": 256,
            "prefill_seconds": 0.0,
            "token_seconds": 0.0,
            "position_seconds": 0.0,  # added to a prefill for each of its positions, padding too
            "cold_seconds": 0.0,  # added to the first forward of the process
            "spike_mib": 0,  # held briefly in each prefill
            "ballast_mib": 0,  # held as a buffer
            "fault": "",  # see `_misbehave`
            "fault_after": 0,  # prefills that go well first
            "journal": "",  # a file that gets a JSON line for each prefill
            "favourite_token": 5,
        }
        values = {name: kwargs.pop(name, default) for name, default in defaults.items()}
        super().__init__(**kwargs)
        for name, value in values.items():
            setattr(self, name, value)


def _misbehave(fault):
    if fault == "segfault":
        ctypes.string_at(0)
    elif fault == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    elif fault == "exit":
        os._exit(7)
    elif fault == "raise":
        raise RuntimeError("the model gave up")
    elif fault == "allocate":
        torch.empty(2**60, dtype=torch.uint8)
    elif fault == "cuda_oom":
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")
    elif fault == "leak_secret":
        print("my token is", os.environ["MY_TOKEN"], file=sys.stderr)
        raise RuntimeError(f"denied for {os.environ['MY_TOKEN']}")
    elif fault == "hang":
        subprocess.Popen(["sleep", "600"], start_new_session=True)
        ctypes.PyDLL(None).sleep(600)  # holds the GIL, as a stuck kernel can


class KnownForCausalLM(PreTrainedModel, GenerationMixin):
    config_class = KnownConfig

    def __init__(self, config):
        super().__init__(config)
        self.embed = torch.nn.Embedding(config.vocab_size, config.vocab_size)
        self.ballast = torch.ones(config.ballast_mib * 2**20, dtype=torch.uint8, device="cpu")
        self.prefills = 0
        self.post_init()

    def forward(self, input_ids, attention_mask=None, past_key_values=None, **kwargs):
        config = self.config
        end = time.perf_counter()
        if input_ids.shape[1] > 1:
            end += config.prefill_seconds + (0 if self.prefills else config.cold_seconds)
            end += config.position_seconds * input_ids.numel()
            self._on_prompt(input_ids)
        else:
            end += config.token_seconds
        logits = self.embed(input_ids)
        logits[..., config.favourite_token] = 100
        time.sleep(max(0, end - time.perf_counter()))
        return CausalLMOutputWithPast(logits=logits)

    def _on_prompt(self, input_ids):
        config = self.config
        if config.journal:
            entry = {"pid": os.getpid(), "time": time.time(), "input_ids": input_ids.tolist()}
            entry |= {"threads": torch.get_num_threads(), "marker": os.environ.get("MARKER")}
            with open(config.journal, "a") as journal:
                journal.write(json.dumps(entry) + "\n")
        if self.prefills >= config.fault_after:
            _misbehave(config.fault)
        self.prefills += 1
        torch.ones(config.spike_mib * 2**20, dtype=torch.uint8)

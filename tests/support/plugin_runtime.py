"""The worker's half of plugin_backend.py."""

import time

import torch
from steadybench.runtime.backends.base import Backend


class Nap(Backend):
    def prepare(self):
        self.seconds = self.session.experiment.backend.seconds

    def load(self):
        self.output = {"logits": torch.zeros(1, 2)}

    def bind(self):
        return lambda: time.sleep(self.seconds) or self.output

    def predict(self, inputs):
        return {name: value.numpy() for name, value in self.output.items()}

    def effective(self):
        return {"device": "cpu", "seconds": self.seconds}

    def weight_bytes(self):
        return 0

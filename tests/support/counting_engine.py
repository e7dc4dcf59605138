"""An engine that generates, written from the guide alone."""

import time
from dataclasses import dataclass

from steadybench import BackendConfig, Engine


@dataclass(kw_only=True)
class CountingConfig(BackendConfig):
    implementation = "support.counting_engine.Counting"

    _target_: str = "support.counting_engine.CountingConfig"
    name: str = "counting"


class Counting(Engine):
    def load(self):
        self.rows = len(self.workload.inputs["input_ids"])

    def generate(self, mark):
        def call():
            for _ in range(count := self.workload.kwargs["max_new_tokens"]):
                time.sleep(0.002)
                mark()
            return [list(range(count))] * self.rows

        return call

    def effective(self):
        return {"backend": "counting"}

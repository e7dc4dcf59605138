"""An engine that lives outside steadybench: it runs the graph that `torch.export` captures of a model."""

import tempfile
from dataclasses import dataclass
from functools import partial

from steadybench import BackendConfig, Engine, option


@dataclass(kw_only=True)
class ExportedConfig(BackendConfig):
    implementation = "exported.ExportedEngine"
    distribution = "torch"

    _target_: str = "exported.ExportedConfig"
    name: str = "exported"

    decompose: bool = option(False, "Lower the graph to PyTorch's core operators.")


class ExportedEngine(Engine):
    def prepare(self):
        import torch  # not at the top, since the command itself imports this file for its keys

        self.inputs = {name: torch.from_numpy(array) for name, array in self.workload.inputs.items()}
        self.inputs |= {"use_cache": False, "return_dict": False, **self.workload.kwargs}
        program = torch.export.export(self.subject.module(), (), self.inputs)
        self.file = self.session.cleanup.enter_context(tempfile.TemporaryDirectory()) + "/model.pt2"
        torch.export.save(program.run_decompositions() if self.config.decompose else program, self.file)

    def load(self):
        import torch

        self.graph = torch.export.load(self.file).module().requires_grad_(False)

    def forward(self):
        return partial(self.graph, **self.inputs)

    def weight_bytes(self):
        return sum(weight.nbytes for weight in self.graph.parameters())

    def effective(self):
        return {"backend": "exported", "device": "cpu", "dtype": "float32", "nodes": len(self.graph.graph.nodes)}

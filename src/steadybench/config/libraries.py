"""The libraries that ship models, as far as the config alone can tell of them."""

import os
from typing import TYPE_CHECKING

from steadybench.config.model import PretrainedConfig
from steadybench.config.scenario import TimedConfig
from steadybench.core.errors import Unsupported

if TYPE_CHECKING:
    from steadybench.config.experiment import Experiment

LIBRARIES = ("transformers", "sentence-transformers", "timm", "diffusers")
MODULES, PIPELINE = "modules.json", "model_index.json"  # the files by which two of them are known
PIPELINE_ENGINE = "steadybench.engines.pytorch.pipeline.PipelineEngine"


def runs_as_shipped(experiment: "Experiment", library: str) -> bool:
    """For a checkpoint that transformers can read too, as a bare model. That is what it is on random inputs."""
    scenario, asked = experiment.scenario, experiment.backend.library
    return asked == library if asked else isinstance(scenario, TimedConfig) and bool(scenario.inputs)


def check_library(experiment: "Experiment") -> None:
    model, asked = experiment.model, experiment.backend.library
    if asked in LIBRARIES[1:] and model.implementation != PretrainedConfig.implementation:
        other = "a ready file, which runs as it is" if isinstance(model, PretrainedConfig) else f"model={model.name}"
        raise Unsupported(f"backend.library={asked} needs a checkpoint of that library, not {other}. Remove the key.")


def likely_imports(experiment: "Experiment") -> tuple[str, ...]:
    """For a fork server, which spares each worker seconds. Only a worker can look into a model on the hub."""
    name, asked = experiment.backend.model or "", experiment.backend.library
    if asked == "diffusers" or (name and os.path.isfile(os.path.join(name, PIPELINE))):
        return (PIPELINE_ENGINE.rpartition(".")[0],)
    pools = asked or name.startswith("sentence-transformers/") or (name and os.path.isfile(os.path.join(name, MODULES)))
    return ("sentence_transformers",) if pools and runs_as_shipped(experiment, "sentence-transformers") else ()

"""Which model is measured."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from steadybench.config.schema import Group, option
from steadybench.errors import Unsupported
from steadybench.result import Notice

if TYPE_CHECKING:
    from steadybench.config.experiment import Experiment


@dataclass(kw_only=True)
class ModelConfig(Group):
    prefix: ClassVar[str] = "model."
    default_choice: ClassVar[str] = "pretrained"
    implementation: ClassVar[str]  # the dotted path of its runtime class, which only a worker imports


@dataclass(kw_only=True)
class PretrainedConfig(ModelConfig):
    """A checkpoint from the Hugging Face Hub or from a folder."""

    implementation: ClassVar[str] = "steadybench.runtime.models.pretrained.Pretrained"

    _target_: str = "steadybench.config.model.PretrainedConfig"
    name: str = "pretrained"

    name_or_path: str | None = option(None, "A hub name or a folder.")
    revision: str | None = option(None, "A branch, tag or commit on the hub.")
    overrides: dict[str, Any] = option(
        dict, "Changes to the model's own config, such as `num_hidden_layers`. A key that it lacks is refused."
    )

    def resolve_with(self, experiment: "Experiment") -> Iterator[Notice]:
        backend = experiment.backend
        chosen = backend.model or self.name_or_path
        if not chosen:
            raise Unsupported(
                "No model is set. Give backend.model=NAME_OR_FOLDER, or try: bench --config-name=llama_bnb"
            )
        chosen = os.path.expanduser(chosen)
        backend.model = self.name_or_path = chosen.rstrip("/") or chosen
        revision = backend.model_kwargs.get("revision")
        if revision is not None:
            if self.revision not in (None, str(revision)):
                raise Unsupported(
                    f"model.revision={self.revision} and backend.model_kwargs.revision={revision} differ. Keep one."
                )
            self.revision = str(revision)
        yield from ()

"""Which model is measured."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Self

from steadybench.config.schema import Group, Notices, agreed, option
from steadybench.config.values import within_layer_limit
from steadybench.core.errors import Unsupported

if TYPE_CHECKING:
    from steadybench.config.experiment import Experiment


@dataclass(kw_only=True)
class ModelConfig(Group):
    prefix: ClassVar[str] = "model."
    default_choice: ClassVar[str] = "pretrained"
    # Only a worker imports these.
    implementation = ""  # the dotted path of the Source of a transformers model
    subject: ClassVar[str] = "steadybench.hf.subject.TransformersSubject"
    estimator: ClassVar[str | None] = "steadybench.engines.pytorch.sizes.estimate"  # the job of `bench plan`
    libraries: ClassVar[tuple[str, ...]] = (  # what all its points need, in any engine
        "steadybench.hf.subject",
        "transformers.modeling_utils",
        "transformers.modeling_layers",
        "transformers.generation.utils",
        "transformers.models.auto.modeling_auto",
        "transformers.models.auto.tokenization_auto",
    )

    @classmethod
    def from_dict(cls, data: Any) -> Self:
        """A block from nanotron says which architecture it is, so its file need not choose one."""
        unchosen = PretrainedConfig.defaults()
        if isinstance(data, Mapping) and data.get("_target_", unchosen["_target_"]) == unchosen["_target_"]:
            for choice in cls.choices():
                if data.get(f"is_{choice.name}_config"):
                    kept = {key: value for key, value in data.items() if (key, value) not in unchosen.items()}
                    return super().from_dict(kept | {"_target_": choice._target_})
        return super().from_dict(data)

    def random_because(self, experiment: "Experiment") -> str | None:
        """The setting that makes the weights random, and so the outputs meaningless; None if they are trained."""
        return "backend.no_weights=true" if experiment.backend.random_weights else None


@dataclass(kw_only=True)
class PretrainedConfig(ModelConfig):
    """A checkpoint from the Hugging Face Hub or from a folder."""

    implementation = "steadybench.hf.models.pretrained.Pretrained"

    _target_: str = "steadybench.config.model.PretrainedConfig"
    name: str = "pretrained"

    name_or_path: str | None = option(None, "A hub name or a folder.")
    revision: str | None = option(None, "A branch, tag or commit on the hub.")
    overrides: dict[str, Any] = option(
        dict,
        "Changes to the model's own config, such as `num_hidden_layers`. A key that it lacks is refused.",
        within_layer_limit,
    )

    def resolve_with(self, experiment: "Experiment") -> Notices:
        backend = experiment.backend
        chosen = backend.model or self.name_or_path
        if not chosen:
            self.refuse_foreign_keys()
            raise Unsupported(
                "No model is set. Give backend.model=NAME_OR_FOLDER, a shape such as model=llama_tiny, or your own "
                "code as model=custom model.factory=FILE.py:NAME. Or try: bench --config-name=llama_bnb"
            )
        chosen = os.path.expanduser(chosen)
        backend.model = self.name_or_path = chosen.rstrip("/") or chosen
        revision = None if (given := backend.model_kwargs.get("revision")) is None else str(given)
        self.revision = agreed("model.revision", self.revision, "backend.model_kwargs.revision", revision)
        yield from ()

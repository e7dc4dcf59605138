"""The tasks, and which of them a model is for."""

from collections.abc import Callable
from dataclasses import dataclass

from steadybench.errors import Unsupported
from steadybench.runtime.models.pretrained import Pretrained
from steadybench.runtime.tasks.inputs import InputMaker, Inputs


@dataclass(frozen=True)
class Task:
    name: str
    auto_class: str
    endings: tuple[str, ...]  # of the class names in a checkpoint's `architectures`
    inputs: Callable[[InputMaker], Inputs]
    generates: bool = False


TASKS = (
    Task("text-generation", "AutoModelForCausalLM", ("ForCausalLM", "LMHeadModel"), InputMaker.prompt, True),
    Task("fill-mask", "AutoModelForMaskedLM", ("ForMaskedLM",), InputMaker.text),
    Task("text-classification", "AutoModelForSequenceClassification", ("ForSequenceClassification",), InputMaker.text),
    Task("feature-extraction", "AutoModel", ("Model",), InputMaker.text),
)


def choose_task(source: Pretrained, asked: str | None) -> Task:
    architecture = (source.config.architectures or ["Model"])[0]
    for task in TASKS:
        if task.name == asked if asked else architecture.endswith(task.endings):
            if source.model_class(task.auto_class) is None:
                raise Unsupported(f"backend.task={task.name} does not fit a {source.config.model_type} model.")
            return task
    raise Unsupported(f"The task of {architecture} cannot be inferred. Set backend.task.")

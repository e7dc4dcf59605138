"""Which task a model is for, told from its config alone."""

from steadybench.config.tasks import TASKS, Task
from steadybench.core.errors import Unsupported
from steadybench.hf.models import internals
from steadybench.hf.models.source import Source

__all__ = ["Task", "choose_task"]


def choose_task(source: Source, asked: str | None) -> Task:
    config = source.config
    fitting = {task: names for task in TASKS if (names := _class_names(source, task))}
    if asked:
        candidates = [task for task in fitting if task.name == asked]
        problem = f"backend.task={asked} does not fit a {config.model_type} model."
    else:
        candidates = [task for task in fitting if not task.usual_for or config.model_type in task.usual_for]
        problem = f"The task of {(config.architectures or [config.model_type])[0]} cannot be inferred."
    saved = config.architectures or []
    ranked = [task for task in candidates if set(saved) & set(fitting[task])]
    ranked += [task for task in candidates if any(name.endswith(task.endings) for name in saved)]
    if asked:
        ranked += candidates
    elif not saved:
        ranked += _by_model_type(source, candidates)
    if ranked:
        return ranked[0]
    if not fitting:
        raise Unsupported(f"{problem} None of the known tasks fits it, so it cannot be measured.")
    listed = ", ".join(sorted({task.name for task in fitting}))
    raise Unsupported(f"{problem} Set backend.task to one that fits: {listed}.")


def _class_names(source: Source, task: Task) -> tuple[str, ...]:
    """The classes that can do the task for this model, by name, so that none of them is imported."""
    config = source.config
    if config.model_type in task.not_for:
        return ()
    if remote := source.remote_class(task.auto_class):
        return (remote.rpartition(".")[2],)
    return internals.model_class_names(task.auto_class, config)


def _by_model_type(source: Source, candidates: list[Task]) -> list[Task]:
    """With no `architectures`, a type that exists to generate does so, and any other gets no head."""
    is_encoder = any(task.name == "fill-mask" for task in candidates) and not source.config.is_encoder_decoder
    generating = [task for task in candidates if task.generates and not is_encoder]
    headless = [task for task in candidates if task.name == "feature-extraction"]
    return generating + headless + (candidates if len(candidates) == 1 else [])

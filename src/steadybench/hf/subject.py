"""A transformers model as the subject of a scenario: its task, its inputs and how it is scored."""

import re
from functools import cached_property
from typing import Any

import torch

from steadybench.config.evaluation import EvaluationConfig
from steadybench.config.scenario import NEW_TOKENS, InferenceConfig
from steadybench.config.schema import locate
from steadybench.core.errors import Unsupported
from steadybench.hf.data import fingerprint
from steadybench.hf.models.source import Source
from steadybench.hf.scores.drift import Drift
from steadybench.hf.scores.exam import Exam
from steadybench.hf.scores.probes import Timed
from steadybench.hf.tasks.arguments import check_forward_kwargs, generate_kwargs
from steadybench.hf.tasks.inputs import InputMaker
from steadybench.hf.tasks.registry import Task, choose_task
from steadybench.measure.engine import Scoring, Subject, Workload
from steadybench.measure.session import Session


class TransformersSubject(Subject):
    _processor: str | None = None

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self.source: Source = locate(session.experiment.model.implementation)(session)

    @cached_property
    def task(self) -> Task:
        spec, model_type = self.session.experiment.backend, self.source.config.model_type
        if spec.model_type not in (None, model_type):
            raise Unsupported(f"backend.model_type={spec.model_type}, but the model is a {model_type}. Remove the key.")
        return choose_task(self.source, spec.task)

    def identity(self) -> dict[str, Any]:
        data = fingerprint.of_experiment(self.session)
        return {"model_files": self.source.fingerprint()} | ({"data_files": data} if data else {})

    def resolved(self) -> dict[str, Any]:
        model_type = self.source.config.model_type
        return {
            "task": self.task.name,
            "processor": self._processor,
            "library": "transformers",
            "model_type": model_type,
        }

    def module(self) -> Any:
        self.source.fetch()
        return self.source.instantiate(self.source.model_class(self.task.auto_class), dtype=torch.float32).eval()

    def workload(self, config: InferenceConfig) -> Workload:
        source, task = self.source, self.task
        method = config.method if config.method != "auto" else "generate" if task.generates else "forward"
        if method == "generate" and not task.generates:
            raise Unsupported(f"scenario.method=generate does not fit the task {task.name}. Use forward or auto.")
        if method == "generate":
            new_tokens, given, unused = config.new_tokens or NEW_TOKENS, config.generate_kwargs, ["forward_kwargs"]
            kwargs = generate_kwargs(new_tokens, given, source.config.model_type)
        else:
            new_tokens, given, unused = 0, config.forward_kwargs, ["generate_kwargs"]
            kwargs = dict(given)
            check_forward_kwargs(source.model_class(task.auto_class), kwargs)
        unused = config.changed(*unused)
        if not new_tokens and self.session.experiment.asked.get("scenario", {}).get("new_tokens"):
            unused.append("new_tokens")
        for key in unused:
            self.session.note(f"scenario.{key}", f"the method is {method}")
        maker = self._maker = InputMaker(self.session, source, config.input_shapes, new_tokens)
        inputs = maker.make(task)
        self._method, self._given, self._processor = method, given, maker.processor_name
        return Workload(method, inputs, kwargs, maker.shapes)

    def explain(self, error: Exception) -> None:
        if not isinstance(error, TypeError | ValueError | RuntimeError):
            return
        self._maker.refuse_if_caused(error)
        if re.search("not used by the model|unexpected keyword argument", str(error)):
            for key in self._given:
                if f"'{key}'" in str(error):
                    raise Unsupported(
                        f"scenario.{self._method}_kwargs.{key} is not an argument of this model's {self._method}. "
                        "Correct it or remove it."
                    ) from error

    def drift(self, workload: Workload, config: InferenceConfig) -> Scoring:
        return Drift(Timed(self.session, self.source, self.task, workload), config).measure

    def exam(self, config: EvaluationConfig) -> tuple[Workload, Scoring]:
        exam = Exam(self.session, self.source, self.task, config)
        self._processor = exam.processor
        return exam.workload, exam.score

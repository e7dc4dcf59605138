"""Labelled data, read and checked before the model loads, and the scoring of an engine on it."""

from typing import Any

import transformers

from steadybench.config.evaluation import EvaluationConfig, kind_of, score_names
from steadybench.core.errors import Unsupported
from steadybench.hf.data import splits
from steadybench.hf.data.examples import Examples
from steadybench.hf.data.fingerprint import digest
from steadybench.hf.models.source import Source
from steadybench.hf.scores import record
from steadybench.hf.scores.answers import Answers
from steadybench.hf.scores.batches import Batches
from steadybench.hf.scores.classes import Classes, Values
from steadybench.hf.scores.entities import Entities
from steadybench.hf.scores.perplexity import Perplexity
from steadybench.hf.scores.scorer import Scorer
from steadybench.hf.tasks.registry import Task
from steadybench.measure.engine import Engine, Workload
from steadybench.measure.session import Session

_SCORERS: dict[str, type[Scorer]] = {
    "classes": Classes,
    "values": Values,
    "entities": Entities,
    "answers": Answers,
    "tokens": Perplexity,
}


def _untrained(source: Source, task: Task) -> Unsupported:
    return Unsupported(
        f"The checkpoint {source.name} lacks trained weights for {task.name}, and a score of random weights means "
        "nothing. Name a model that was trained for the task, or correct backend.task."
    )


class Exam:
    def __init__(self, session: Session, source: Source, task: Task, config: EvaluationConfig) -> None:
        self.session, self.config = session, config
        self._untrained = _untrained(source, task)
        kind_of(task.name, None)
        model_class = source.model_class(task.auto_class)
        # A language model's head also comes in checkpoints of other classes, such as multimodal ones.
        saved = set(source.config.architectures or ()) & set(dir(transformers))
        if saved and model_class.__name__ not in saved and not task.generates:
            raise self._untrained
        model_config = source.config_for(model_class)
        is_regression = self._is_regression(task, model_config)
        kind, self._names = kind_of(task.name, is_regression), score_names(task.name, is_regression, config.metrics)
        table = splits.read(session, config.dataset, task.name)
        available, table.rows = len(table), table.rows[: config.max_eval_samples]
        examples = self._examples = Examples(session, source, task, table, config.max_length, config.stride)
        self._scorer = _SCORERS[kind](session, config, examples, model_config)
        self._about: dict[str, Any] = {
            "kind": kind,
            "data": table.name,
            "split": table.split,
            "available": available,
            "digest": digest([digest(examples.contents()), self._scorer.references()]),
            **self._scorer.about,
        }
        self._batches = Batches(examples, model_config, config.batch_size or (1 if kind == "tokens" else 8))
        self.processor, shapes = examples.processors.used_name, {"batch_size": self._batches.size}
        if examples.tokens:
            shapes["max_length"] = examples.tokens.length
        elif config.max_length:
            session.note("scenario.max_length", "the inputs are images")
        if config.stride is not None and kind in ("classes", "values"):
            session.note("scenario.stride", f"{task.name} reads no windows")
        self.workload = Workload(inputs=self._batches.first(), shapes=shapes)

    def score(self, engine: Engine) -> dict[str, Any]:
        if any(notice["code"] == "random_weights" for notice in self.session.warnings):
            raise self._untrained
        rows, broken = self._batches.score(self.session, engine, self._scorer)
        self._report_truncation()
        return self._about | record.of(self.session, self._about["kind"], self._names, rows, broken)

    def _is_regression(self, task: Task, model_config: Any) -> bool:
        asked = self.config.is_regression
        if task.name != "text-classification":
            if asked is not None:
                self.session.note("scenario.is_regression", f"the task is {task.name}")
            return False
        outputs: int = model_config.num_labels
        if asked not in (None, outputs == 1):
            has = "one output, which is a number and not a class" if outputs == 1 else f"{outputs} classes"
            raise Unsupported(
                f"is_regression={str(asked).lower()}, but the model has {has}. Correct it, or name another model."
            )
        return outputs == 1

    def _report_truncation(self) -> None:
        examples = self._examples
        self._about["truncated"] = len(examples.truncated)
        if examples.truncated and examples.tokens:
            what, most = "texts", examples.tokens.length
            if examples.task == "question-answering":
                what, most = "questions", most // 3
            self.session.warn(
                "truncated",
                f"{len(examples.truncated)} of {len(examples)} {what} were cut to {most} tokens (the first: "
                f"{examples.table.place(min(examples.truncated))}). Raise scenario.max_length if the model allows.",
            )

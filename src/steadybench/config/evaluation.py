"""Scoring a model on labelled data."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from steadybench.config.dataset import DatasetConfig
from steadybench.config.scenario import ScenarioConfig, refuse_random_weights
from steadybench.config.schema import Notices, Role, count, not_applicable, option
from steadybench.config.values import at_least, distinct, one_of
from steadybench.core.errors import Unsupported

if TYPE_CHECKING:
    from steadybench.config.experiment import Experiment

# What a task's model predicts. A text classifier with one output predicts values instead.
KINDS = {
    "text-classification": "classes",
    "image-classification": "classes",
    "token-classification": "entities",
    "question-answering": "answers",
    "text-generation": "tokens",
}
# The metrics that fit each kind. The first is its default.
FITTING = {
    "classes": (
        *("accuracy", "f1", "precision", "recall", "f1_macro", "f1_weighted"),
        *("matthews_correlation", "top5_accuracy"),
    ),
    "values": ("mse", "rmse", "mae", "pearsonr", "spearmanr"),
    "entities": ("seqeval", "f1", "precision", "recall", "accuracy"),
    "answers": ("squad", "squad_v2", "f1", "exact_match"),
    "tokens": ("perplexity",),
}
_SEVERAL = {
    "seqeval": ("f1", "precision", "recall", "accuracy"),
    "squad": ("f1", "exact_match"),
    "squad_v2": ("f1", "exact_match"),
}
_metric = one_of(*dict.fromkeys(name for names in FITTING.values() for name in names))
_metrics = distinct(_metric, "Name at least one, such as accuracy.")


def kind_of(task: str, is_regression: bool | None) -> str:
    if task not in KINDS:
        raise Unsupported(
            f"scenario=evaluation cannot score the task {task}. Set backend.task to one of {', '.join(KINDS)}; "
            "or use scenario=inference with scenario.drift=true, which needs no labels."
        )
    return "values" if is_regression and task == "text-classification" else KINDS[task]


def score_names(task: str, is_regression: bool | None, metrics: list[str] | None) -> list[str]:
    """The scores that these metrics give, each without `quality.`. Refuses a metric that does not fit the task."""
    kind = kind_of(task, is_regression)
    for name in metrics or ():
        if name not in FITTING[kind]:
            what = "a regression" if kind == "values" else task
            other = task == "text-classification" and name in FITTING["classes"] + FITTING["values"]
            raise Unsupported(
                f"The metric {name} does not fit {what}. Use any of: {', '.join(FITTING[kind])}."
                + (f" It needs is_regression={str(kind != 'values').lower()}, and a model to match." if other else "")
            )
    return list(dict.fromkeys(score for name in metrics or FITTING[kind][:1] for score in _SEVERAL.get(name, [name])))


@dataclass(kw_only=True)
class EvaluationConfig(ScenarioConfig):
    """Scores the model on labelled data; see [quality](quality.md)."""

    implementation: ClassVar[str] = "steadybench.scenarios.evaluation.Evaluation"
    lists = ("metrics",)

    _target_: str = "steadybench.config.evaluation.EvaluationConfig"
    name: str = "evaluation"

    dataset: DatasetConfig = option(DatasetConfig, "The labelled data; see below.")
    metrics: list[str] | None = option(
        None,
        "`accuracy`, `f1`, `mse`, `pearsonr`, `seqeval`, `squad`, `perplexity`, … The task's usual one.",
        _metrics,
        role=Role.EFFORT,
    )
    max_eval_samples: int | None = count(None, "Score only the first rows of the split.")
    is_regression: bool | None = option(
        None, "Whether a text classifier predicts a number. It does when it has one output."
    )
    batch_size: int | None = count(None, "Inputs in one call: 8, or 1 for perplexity.")
    max_length: int | None = option(
        None,
        "The most tokens in one input: 384 for questions, 1024 for perplexity, else 512, within the model's context.",
        at_least(8),
    )
    stride: int | None = option(
        None, "The tokens that neighbouring windows of a long text share. A third of `max_length`.", at_least(0)
    )

    def resolve(self) -> Notices:
        if not self.dataset.path:
            raise Unsupported(
                "scenario=evaluation needs data. Set scenario.dataset.path to a file, folder or hub name."
            )
        self.dataset.require_present()
        if len(self.dataset.ref_keys or ()) > 1:
            raise Unsupported(
                f"scenario.dataset.ref_keys={self.dataset.ref_keys} names several columns, and an example is scored "
                "against one. Keep one."
            )
        if self.metrics and not any(set(self.metrics) <= set(names) for names in FITTING.values()):
            raise Unsupported(f"scenario.metrics={self.metrics} mixes the metrics of different tasks. Keep one task's.")
        yield from super().resolve()

    def resolve_with(self, experiment: "Experiment") -> Notices:
        refuse_random_weights(experiment, "scenario=evaluation")
        task = experiment.backend.task or ("text-classification" if self.is_regression else None)
        if task:
            # Where the user does not say, the model will; until then the metrics speak for it.
            by_metrics = bool(self.metrics and self.metrics[0] in FITTING["values"])
            score_names(task, by_metrics if self.is_regression is None else self.is_regression, self.metrics)
        if self.dataset.calibration_split and "calibration" not in experiment.quantization.key_names():
            yield not_applicable("scenario.dataset.calibration_split", "only static quantization is calibrated")

"""The run file of `bench tradeoff`. A key that a group also has is borrowed from it, with its default and rules."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

from steadybench.config.backend import BackendConfig
from steadybench.config.dataset import DatasetConfig
from steadybench.config.evaluation import EvaluationConfig
from steadybench.config.experiment import Experiment
from steadybench.config.onnx import OnnxRuntimeConfig
from steadybench.config.onnx_quantization import Calibration, OnnxQuantization
from steadybench.config.schema import Notices, Section, count, default_of, not_applicable, option
from steadybench.config.values import at_least, distinct, one_of, rule
from steadybench.core.errors import ConfigError
from steadybench.core.result import Notice

TEXT, IMAGES = "text-classification", "image-classification"
TASKS = (TEXT, "token-classification", "question-answering", IMAGES)
_REQUIRED = {
    "model_name_or_path": "a hub name or a folder",
    "task": ", ".join(TASKS),
    "framework": "onnxruntime",
    "quantization_approach": "dynamic or static",
    "dataset.path": "a hub name, a folder or one file",
    "metrics": "a list such as [accuracy]",
}
_SIZES = "Give one or more whole numbers from 1, such as [1,8]."
_sizes = distinct(rule(lambda size: size >= 1, _SIZES), _SIZES)
_no_training = rule(
    lambda value: not value, "Quantization-aware training is not supported: a model is quantized as it is. Set false."
)


def shape_label(shape: dict[str, Any]) -> str:
    length = shape.get("sequence_length")
    return f"batch {shape['batch_size']}" + (f", {length:,} token{'s' * (length > 1)}" if length else "")


def _as_in(section: type[Section], key: str) -> tuple[Callable[[], Any], str, Any]:
    item = section.__dataclass_fields__[key]
    return lambda: default_of(item), item.metadata["doc"], item.metadata["parse"]


def _cpu(value: str) -> str:
    if value.lower() != "cpu":
        raise ValueError("ONNX Runtime's int8 operators run on the CPU alone. Use cpu.")
    return "cpu"


@dataclass(kw_only=True)
class TaskArgs(Section):
    """What the task's name leaves open."""

    is_regression: bool | None = option(None, "Whether the labels are numbers. Required for text classification.")


@dataclass(kw_only=True)
class FrameworkArgs(Section):
    """How the optimized model is exported and run."""

    opset: int = option(*_as_in(OnnxRuntimeConfig, "opset"))
    optimization_level: int = option(*_as_in(OnnxRuntimeConfig, "optimization_level"))


@dataclass(kw_only=True)
class TimeArgs(Section):
    """How long each batch size and length is timed."""

    duration: float = option(30.0, "Seconds of timed calls for each side, shared among the trials.", at_least(0))
    warmup_runs: int = option(10, "Untimed calls in each process, after its first call.", at_least(0))
    trials: int = option(3, "Fresh pairs of processes. The speed-up's interval is built over them.", at_least(2))


@dataclass(kw_only=True)
class RunFile(Section):
    """A model, how to quantize it, and the data and sizes to judge it on."""

    lists = ("operators_to_quantize", "node_exclusion", "metrics", "batch_sizes", "input_lengths")

    model_name_or_path: str = option("", "Required. A hub name or a folder.")
    task: str | None = option(None, f"Required. One of {', '.join(f'`{task}`' for task in TASKS)}.", one_of(*TASKS))
    task_args: TaskArgs = option(TaskArgs, "See below.")
    framework: str | None = option(None, "Required. `onnxruntime`.", one_of("onnxruntime"))
    framework_args: FrameworkArgs = option(FrameworkArgs, "See below.")
    quantization_approach: str | None = option(
        None,
        "Required. `dynamic`, or `static`, which needs `calibration` and `dataset.calibration_split`.",
        one_of("dynamic", "static"),
    )
    operators_to_quantize: list[str] = option(*_as_in(OnnxQuantization, "operators_to_quantize"))
    node_exclusion: list[str] = option(*_as_in(OnnxQuantization, "node_exclusion"))
    per_channel: bool = option(*_as_in(OnnxQuantization, "per_channel"))
    reduce_range: bool | None = option(*_as_in(OnnxQuantization, "reduce_range"))
    aware_training: bool = option(False, "True is refused.", _no_training)
    calibration: Calibration = option(Calibration, "For static quantization; see below.")
    dataset: DatasetConfig = option(
        DatasetConfig,
        "Required. To score and calibrate on. A relative `path` is looked for here, then beside the file.",
    )
    metrics: list[str] | None = option(
        None,
        "Required. Such as `accuracy`, `f1`, `mse`, `seqeval` or `squad`.",
        lambda names: names and _as_in(EvaluationConfig, "metrics")[2](names),
    )
    max_eval_samples: int | None = option(*_as_in(EvaluationConfig, "max_eval_samples"))
    max_length: int | None = option(*_as_in(EvaluationConfig, "max_length"))
    stride: int | None = option(*_as_in(EvaluationConfig, "stride"))
    time_benchmark_args: TimeArgs = option(TimeArgs, "See below.")
    batch_sizes: list[int] = option(lambda: [4, 8], "Each is timed at every length.", _sizes)
    input_lengths: list[int] = option(lambda: [128], "Tokens in a row of a timed call.", _sizes)
    device: str = option("cpu", "Only `cpu`, where the int8 operators run.", _cpu)
    threads: int | None = count(None, "Threads inside one operator, for both sides.")
    seed: int = option(*_as_in(BackendConfig, "seed"))
    processor: str | None = option(*_as_in(BackendConfig, "processor"))
    model_kwargs: dict[str, Any] = option(*_as_in(BackendConfig, "model_kwargs"))
    launcher: dict[str, Any] = option(dict, "Keys of `launcher=process`, such as `timeout` and `cpu_affinity`.")
    name: str | None = option(None, "The run's name. The file's by default.")
    output_dir: str | None = option(*_as_in(Experiment, "output_dir"))
    resume: bool = option(*_as_in(Experiment, "resume"))
    print_report: bool = option(*_as_in(Experiment, "print_report"))
    log_report: bool = option(*_as_in(Experiment, "log_report"))

    def __post_init__(self) -> None:
        super().__post_init__()
        self.notices: list[Notice] = []

    @classmethod
    def from_dict(cls, data: Any) -> Self:
        """Raises ConfigError. The rules that the groups have are checked when the two sides are built."""
        run = super().from_dict(data)
        run.notices = list(run._checked(has_calibration=bool(data.get("calibration"))))
        return run

    @property
    def is_static(self) -> bool:
        return self.quantization_approach == "static"

    @property
    def shapes(self) -> list[dict[str, int]]:
        lengths = [{}] if self.task == IMAGES else [{"sequence_length": length} for length in self.input_lengths]
        return [{"batch_size": size, **length} for size in self.batch_sizes for length in lengths]

    def _checked(self, has_calibration: bool) -> Notices:
        values = vars(self) | {"dataset.path": self.dataset.path}
        if missing := [f"{key} ({what})" for key, what in _REQUIRED.items() if not values[key]]:
            raise ConfigError(f"The run file must give {'; '.join(missing)}.")
        if self.task == TEXT and self.task_args.is_regression is None:
            raise ConfigError(
                f"task={TEXT} needs task_args.is_regression: false if the labels are classes, true if they are numbers."
            )
        if self.is_static and not has_calibration:
            raise ConfigError(
                "quantization_approach=static needs calibration, such as {method: minmax, num_calibration_samples: "
                "100}. Add it, or use quantization_approach=dynamic."
            )
        if self.is_static and not self.dataset.calibration_split:
            raise ConfigError(
                "quantization_approach=static needs dataset.calibration_split, the split to calibrate on. "
                "One file is the split train, and a slice such as train[:100] works."
            )
        self.dataset.require_present()
        list(self.calibration.resolve())  # a mistake in it is a mistake under either approach
        if has_calibration and not self.is_static:
            yield not_applicable("calibration", "dynamic quantization finds its ranges in every call")
        if self.task == IMAGES:
            yield from self.unused("input_lengths", because="an image has the size that its model takes")

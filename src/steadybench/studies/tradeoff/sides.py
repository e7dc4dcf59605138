"""A run file → the ordinary experiments of its two sides."""

import re
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from steadybench.analysis.verdicts.verdict import BASELINE
from steadybench.config.evaluation import EvaluationConfig
from steadybench.config.experiment import Experiment
from steadybench.config.offer import calibration_keys
from steadybench.config.onnx import OnnxRuntimeConfig
from steadybench.config.onnx_quantization import OnnxDynamic, OnnxQuantization, OnnxStatic
from steadybench.config.run_file import RunFile
from steadybench.core.errors import ConfigError, Unsupported

OPTIMIZED = "optimized"
SIDES = (BASELINE, OPTIMIZED)
Sides = dict[str, Experiment]

_RUN_FILE_KEYS = {
    r"backend\.model\b|model\.name_or_path": "model_name_or_path",
    r"backend\.(opset|optimization_level)": r"framework_args.\1",
    r"backend\.intra_op_num_threads": "threads",
    r"backend\.(task|device|seed|processor|model_kwargs)\b": r"\1",
    r"quantization=onnx_(dynamic|static)": r"quantization_approach=\1",
    r"quantization\.(operators_to_quantize|node_exclusion|per_channel|reduce_range|calibration|dataset)": r"\1",
    r"scenario\.(dataset|metrics|max_eval_samples|max_length|stride)": r"\1",
    r"scenario\.is_regression": "task_args.is_regression",
    r"scenario\.input_shapes\.sequence_length": "input_lengths",
    r"scenario\.input_shapes\.batch_size": "batch_sizes",
}


def in_run_file_terms(message: str) -> str:
    """The groups' rules and warnings name their own keys, and the user wrote the run file's."""
    for pattern, key in _RUN_FILE_KEYS.items():
        message = re.sub(rf"(?<![\w./])(?:{pattern})", key, message)
    return message


@dataclass
class Plan:
    run: RunFile
    folder: Path
    scoring: Sides
    timing: list[Sides]  # one for each of `run.shapes`


def _optimized(run: RunFile) -> tuple[dict[str, Any], dict[str, Any]]:
    """The keys of its backend and its quantization."""
    quantization = {key: getattr(run, key) for key in OnnxQuantization.key_names() if key != "name"}
    quantization["_target_"] = (OnnxStatic if run.is_static else OnnxDynamic)._target_
    if run.is_static:
        quantization |= {"calibration": asdict(run.calibration), "dataset": calibration_keys(run.dataset)}
    return {"_target_": OnnxRuntimeConfig._target_, **asdict(run.framework_args)}, quantization


def _sides(run: RunFile, folder: Path, scenario: dict[str, Any]) -> Sides:
    shared = {key: getattr(run, key) for key in ("task", "device", "seed", "processor", "model_kwargs")}
    shared |= {"model": run.model_name_or_path, "intra_op_num_threads": run.threads}
    groups = {BASELINE: ({"torch_dtype": "float32"}, {}), OPTIMIZED: _optimized(run)}
    sides = {}
    for side, (backend, quantization) in groups.items():
        root = {"name": run.name, "output_dir": str(folder / side), "resume": run.resume, "launcher": run.launcher}
        sides[side] = experiment = Experiment.from_dict(
            root | {"backend": shared | backend, "quantization": quantization, "scenario": scenario}
        )
        if experiment.refusal:
            raise Unsupported(experiment.refusal)
    return sides


def plan(run: RunFile) -> Plan:
    """Raises ConfigError."""
    folder, time = Experiment(name=run.name, output_dir=run.output_dir).folder, run.time_benchmark_args
    scoring = {key: getattr(run, key) for key in ("metrics", "max_eval_samples", "max_length", "stride")}
    # Without the calibration split, the baseline is the same point for either approach and need not be scored twice.
    scoring |= {"_target_": EvaluationConfig._target_, "dataset": asdict(run.dataset) | {"calibration_split": None}}
    if run.task_args.is_regression is not None:
        scoring["is_regression"] = run.task_args.is_regression
    timing = {**asdict(time), "duration": time.duration / time.trials, "iterations": 1, "efficiency": False}
    try:
        return Plan(
            run,
            folder,
            _sides(run, folder, scoring),
            [_sides(run, folder, timing | {"input_shapes": shape}) for shape in run.shapes],
        )
    except ConfigError as error:
        raise ConfigError(in_run_file_terms(str(error)), error.key and in_run_file_terms(error.key)) from None

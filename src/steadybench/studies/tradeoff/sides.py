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
from steadybench.config.run_file import FrameworkArgs, RunFile
from steadybench.core.errors import Unsupported

OPTIMIZED = "optimized"
SIDES = (BASELINE, OPTIMIZED)
CONTRAST = "PyTorch float32, against ONNX Runtime"
Sides = dict[str, Experiment]

_SAME_NAME = {
    "backend": ("task", "device", "seed", "processor", "model_kwargs"),
    "scenario": ("metrics", "max_eval_samples", "max_length", "stride"),
    "quantization": tuple(key for key in OnnxQuantization.key_names() if key != "name"),
}
_RUN_FILE_KEYS = {
    "backend.model": "model_name_or_path",
    "model.name_or_path": "model_name_or_path",
    "backend.intra_op_num_threads": "threads",
    "quantization=onnx_dynamic": "quantization_approach=dynamic",
    "quantization=onnx_static": "quantization_approach=static",
    "quantization.calibration": "calibration",
    "quantization.dataset": "dataset",
    "scenario.dataset": "dataset",
    "scenario.is_regression": "task_args.is_regression",
    "scenario.input_shapes.sequence_length": "input_lengths",
    "scenario.input_shapes.batch_size": "batch_sizes",
    **{f"backend.{key}": f"framework_args.{key}" for key in FrameworkArgs.key_names()},
    **{f"{group}.{key}": key for group, keys in _SAME_NAME.items() for key in keys},
}


def with_run_file_keys(message: str) -> str:
    """The groups' rules and warnings name their own keys, and the user wrote the run file's."""
    named = [f"{key} is {own}" for key, own in _RUN_FILE_KEYS.items() if re.search(rf"\b{re.escape(key)}\b", message)]
    return f"{message} In the run file, {', '.join(named)}." if named else message


@dataclass
class Plan:
    run: RunFile
    folder: Path
    scoring: Sides
    timing: list[Sides]  # one for each of `run.shapes`


def _same_name(run: RunFile, group: str) -> dict[str, Any]:
    return {key: vars(run)[key] for key in _SAME_NAME[group]}


def _optimized(run: RunFile) -> tuple[dict[str, Any], dict[str, Any]]:
    """The keys of its backend and its quantization."""
    quantization = _same_name(run, "quantization")
    quantization["_target_"] = (OnnxStatic if run.is_static else OnnxDynamic)._target_
    if run.is_static:
        quantization |= {"calibration": asdict(run.calibration), "dataset": calibration_keys(run.dataset)}
    return {"_target_": OnnxRuntimeConfig._target_, **asdict(run.framework_args)}, quantization


def _sides(run: RunFile, folder: Path, scenario: dict[str, Any]) -> Sides:
    shared = _same_name(run, "backend") | {"model": run.model_name_or_path, "intra_op_num_threads": run.threads}
    groups = {BASELINE: ({"torch_dtype": "float32"}, {}), OPTIMIZED: _optimized(run)}
    sides = {}
    for side, (backend, quantization) in groups.items():
        root = {"name": run.name, "output_dir": str(folder / side), "resume": run.resume, "launcher": run.launcher}
        sides[side] = experiment = Experiment.from_dict(
            root | {"backend": shared | backend, "quantization": quantization, "scenario": scenario}
        )
        if experiment.refusal:
            raise Unsupported(with_run_file_keys(experiment.refusal))
    return sides


def plan(run: RunFile) -> Plan:
    """Raises ConfigError."""
    folder, time = Experiment(name=run.name, output_dir=run.output_dir).folder, run.time_benchmark_args
    scoring = _same_name(run, "scenario")
    # Without the calibration split, the baseline is the same point for either approach and need not be scored twice.
    scoring |= {"_target_": EvaluationConfig._target_, "dataset": asdict(run.dataset) | {"calibration_split": None}}
    if run.task_args.is_regression is not None:
        scoring["is_regression"] = run.task_args.is_regression
    timing = {**asdict(time), "duration": time.duration / time.trials, "iterations": 1, "efficiency": False}
    scored = _sides(run, folder, scoring)
    return Plan(run, folder, scored, [_sides(run, folder, timing | {"input_shapes": shape}) for shape in run.shapes])

"""The side job that exports a model, and checks the file against PyTorch."""

import re
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import masking_utils

from steadybench.config.onnx import NEWEST_OPSET, OnnxRuntimeConfig
from steadybench.config.scenario import InputShapes
from steadybench.config.schema import locate
from steadybench.core import swap
from steadybench.core.errors import PointFailure, Unsupported
from steadybench.engines.onnxruntime import graph, sessions
from steadybench.engines.pytorch.base import cause
from steadybench.hf.models import census, internals
from steadybench.hf.models.source import Source
from steadybench.hf.tasks.inputs import InputMaker, Inputs
from steadybench.hf.tasks.text import context
from steadybench.measure.session import Progress, Session

TOLERANCE = 1e-3  # of an output's largest value; rounding gives about a hundredth of it
# Rows, tokens, decoder tokens, choices and padding. The first is traced, and the others check the trace.
_SHAPES = ((2, 12, 5, 2, 0.25), (3, 37, 9, 3, 0.4), (1, 7, 4, 2, 0.0))


class _Positional(torch.nn.Module):
    """The exporter wants tensors in and tensors out."""

    def __init__(self, model: Any, names: list[str], kwargs: dict[str, Any]) -> None:
        super().__init__()
        self.model, self._names, self._kwargs = model, names, kwargs

    def named(self, *tensors: torch.Tensor) -> dict[str, torch.Tensor]:
        found: dict[str, torch.Tensor] = {}
        for name, value in self.model(**dict(zip(self._names, tensors, strict=True)), **self._kwargs).items():
            parts = {f"{name}.{i}": part for i, part in enumerate(value)} if isinstance(value, tuple) else {name: value}
            found |= {key: part for key, part in parts.items() if isinstance(part, torch.Tensor)}
        return found

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(self.named(*tensors).values())


def _samples(session: Session, source: Source, sizes: dict[str, Any], segments: bool) -> list[Inputs]:
    limit = min(context(source.config, side) or 2**20 for side in ("encoder", "decoder"))
    samples: list[Inputs] = []
    for rows, length, decoder_length, choices, padding in _SHAPES:
        shapes = InputShapes(batch_size=rows, num_choices=choices, padding=padding, **sizes)
        shapes.sequence_length = min(length, limit if rows > 2 else limit - 1)
        shapes.decoder_sequence_length = min(decoder_length, shapes.sequence_length)
        # What the maker has to say about these sizes is nothing that the user asked for.
        maker = InputMaker(replace(session, warnings=[]), source, shapes, 0)
        inputs = maker.make()
        if segments:
            inputs["token_type_ids"] = np.asarray(maker.random.integers(2, size=inputs["input_ids"].shape))
        if samples and "attention_mask" in samples[0]:
            inputs.setdefault("attention_mask", sessions.implied("attention_mask", [], inputs))
        samples.append(inputs)
    return samples


def _write(module: _Positional, sample: Inputs, axes: dict[str, dict[int, str]], path: Path, opset: int) -> None:
    try:
        # Given no mask, a decoder looks for several sequences packed into a row, with an operator that ONNX lacks.
        unpacked = swap.items(vars(masking_utils), {"find_packed_sequence_indices": lambda positions: None})
        with warnings.catch_warnings(), unpacked:
            warnings.simplefilter("ignore")  # the tracer warns at every `if`; the check tells whether one mattered
            # The newer exporter starts at opset 18. Past 2 GB this one puts the weights into files beside the graph.
            torch.onnx.export(
                module,
                tuple(map(torch.from_numpy, sample.values())),
                str(path),
                input_names=list(sample),
                output_names=[name for name in axes if name not in sample],
                dynamic_axes=axes,
                opset_version=opset,
                dynamo=False,
            )
    except Exception as error:
        if isinstance(error, MemoryError | OSError) or "alloc" in str(error):
            raise
        added = re.search(r"added in version (\d+)", str(error))
        way = "Use backend=pytorch, or give a file of your own as backend.onnx_file."
        if added and int(added[1]) <= NEWEST_OPSET:
            way = f"Use opset {added[1]} or later."
        elif opset < NEWEST_OPSET and not added:
            way = f"Try opset {NEWEST_OPSET}. Failing that: {way}"
        reason = re.split(r" Support for this| Please ", cause(error))[0].rstrip(".")
        raise Unsupported(
            f"{type(module.model).__name__} cannot be exported at backend.opset={opset}: {reason}. {way}"
        ) from error


def _difference(expected: np.ndarray, found: np.ndarray, mask: np.ndarray | None) -> float:
    """The largest difference as a share of the largest value. What a padded position holds is never read."""
    if expected.shape != found.shape:
        return float("inf")
    if mask is not None and expected.shape[: mask.ndim] == mask.shape:
        expected, found = expected[mask > 0], found[mask > 0]
    finite = np.isfinite(expected)
    if not np.array_equal(finite, np.isfinite(found)):
        return float("inf")
    expected, found = expected[finite].astype(float), found[finite].astype(float)
    return float(np.abs(expected - found).max(initial=0) / np.abs(expected).max(initial=1e-6))


def _check(path: Path, declared: dict[str, Any], cases: list[tuple[Inputs, Inputs]]) -> float:
    runtime, worst = sessions.start(path, sessions.options()), 0.0
    way = (
        "The model's code takes a path that depends on its inputs, and an export records only one. Use "
        "backend=pytorch, or give a file of your own as backend.onnx_file."
    )
    for inputs, expected in cases:
        shape = " × ".join(map(str, next(iter(inputs.values())).shape))
        try:
            outputs = runtime.run(list(expected), sessions.feed(declared, inputs))
        except Exception as error:
            raise PointFailure(f"The export fails on inputs of {shape}: {cause(error)}. {way}") from error
        for name, found in zip(expected, outputs, strict=True):
            difference = _difference(expected[name], found, inputs.get("attention_mask"))
            if difference > TOLERANCE:
                raise PointFailure(
                    f"The export does not compute what PyTorch does: on inputs of {shape}, {name} differs by "
                    f"{difference:.2g} of its largest value, and {TOLERANCE:g} is allowed. {way}"
                )
            worst = max(worst, difference)
    return worst


def export(session: Session, target: str, sizes: dict[str, Any], segments: bool, kwargs: Any) -> graph.Facts:
    """Job: write the float32 graph."""
    config, path = session.experiment.backend, Path(target)
    assert isinstance(config, OnnxRuntimeConfig)
    own = replace(session, warnings=[])  # kept with the entry, and given again whenever it is used
    source = locate(session.experiment.model.implementation)(own)
    if stored := internals.stored_format(source.config):
        raise Unsupported(
            f"{source.name} is quantized already, with {stored}, and only float weights can be exported to ONNX. "
            "Use backend=pytorch, or name the unquantized model."
        )
    samples = _samples(session, source, sizes, segments)
    source.fetch()
    session.report(Progress("exporting to ONNX"))
    own.warnings.clear()
    torch.manual_seed(config.seed)
    model = source.as_shipped(config.merge_adapter, dtype=torch.float32, attn_implementation="eager")
    no_cache = {"use_cache": False} if getattr(model.config.get_text_config(), "use_cache", False) else {}
    module = _Positional(model, list(samples[0]), no_cache | kwargs).eval()
    with torch.no_grad():
        outputs = [module.named(*map(torch.from_numpy, sample.values())) for sample in samples]
        expected = [{name: tensor.numpy() for name, tensor in named.items()} for named in outputs]
        first, second = samples[0] | expected[0], samples[1] | expected[1]
        axes = {  # those in which two samples differ are dynamic
            name: {axis: f"{name}_{axis}" for axis, size in enumerate(array.shape) if size != second[name].shape[axis]}
            for name, array in first.items()
        }
        _write(module, samples[0], axes, path, config.opset)
    # The graph holds a tied weight twice and equal weights once, so it cannot tell how many the model has.
    counted = {"parameters": census.parameter_count(model), "model_class": source.task_class.__name__}
    counted["adapter"] = source.adapter.effective(model) if source.adapter else {}
    del model, module
    facts = graph.describe(path)
    if facts["opset"] != config.opset:
        raise Unsupported(
            f"backend.opset={config.opset} was asked for, but torch {torch.__version__} wrote opset {facts['opset']}. "
            "Ask for another."
        )
    session.report(Progress("checking the export"))
    error = _check(path, facts["inputs"], list(zip(samples, expected, strict=True)))
    return facts | counted | {"export_error": error, "seed": config.seed, "warnings": own.warnings}

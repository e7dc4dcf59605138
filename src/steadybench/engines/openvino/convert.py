"""The side jobs that convert a model to an IR and check it. optimum-intel would need an older transformers."""

from pathlib import Path
from typing import Any

import openvino as ov
import openvino.opset13 as ops
import torch
from openvino.passes import MakeStateful, Manager

from steadybench.core.errors import cause
from steadybench.engines.common import tracing
from steadybench.engines.common.checkpoint import Checkpoint, DecoderCheck
from steadybench.engines.common.feeding import feed
from steadybench.engines.openvino import graph
from steadybench.hf.tasks.inputs import Inputs
from steadybench.measure.session import Progress, Session

_WAY_OUT = "Use backend=pytorch, or convert it with optimum-intel and name the result as backend.model."
_EXACT = {"INFERENCE_PRECISION_HINT": "f32", "KV_CACHE_PRECISION": "f32"}


def _traced(module: Any, sample: Inputs, outputs: list[str], axes: dict[str, dict[int, str]]) -> Any:
    shapes = [[-1 if axis in axes[name] else size for axis, size in enumerate(it.shape)] for name, it in sample.items()]
    kind = type(module.model).__name__
    with tracing.converting(lambda error: f"{kind} cannot be converted for OpenVINO: {cause(error)}. {_WAY_OUT}"):
        example = tuple(map(torch.from_numpy, sample.values()))
        script = torch.jit.trace(module, example, check_trace=False)
        model = ov.convert_model(script, example_input=example, input=shapes)
    for port, name in zip([*model.inputs, *model.outputs], [*sample, *outputs], strict=True):
        port.get_tensor().set_names({name})
    return model


def _make_stateful(model: Any, pairs: dict[str, str]) -> None:
    """Into the form that optimum-intel writes. The CPU plug-in then keeps the cache inside its attention."""
    beams = ops.parameter([-1], ov.Type.i32, "beam_idx")
    beams.output(0).get_tensor().set_names({"beam_idx"})
    model.add_parameters([beams])
    for past in map(model.input, pairs):
        readers, reordered = past.get_target_inputs(), ops.gather(past, beams, 0)
        for reader in readers:
            reader.replace_source_output(reordered.output(0))
    model.validate_nodes_and_infer_types()
    passes = Manager()
    passes.register_pass(MakeStateful(pairs))
    passes.run_passes(model)
    rows = ops.gather(ops.shape_of(model.input("input_ids")), [0], 0)
    for state in (node for node in model.get_ops() if node.get_type_name() == "ReadValue"):
        rest = [axis.min_length for axis in state.get_output_partial_shape(0)][1:]
        empty = ops.constant(0, state.get_output_element_type(0))
        state.set_arguments([ops.broadcast(empty, ops.concat([rows, ops.constant(rest, ov.Type.i64)], 0))])
    model.validate_nodes_and_infer_types()


def _saved(model: Any, target: str, dtype: str) -> tuple[Any, dict[str, Any]]:
    """A request that runs the file in float32, and the file's facts."""
    ov.save_model(model, target, compress_to_fp16=dtype != "float32")
    saved = graph.read(Path(target))
    return graph.core().compile_model(saved, "CPU", _EXACT).create_infer_request(), graph.describe(saved)


def decoder(session: Session, target: str, dtype: str) -> dict[str, Any]:
    """Job: a language model with a cache."""
    checkpoint = Checkpoint(session, "OpenVINO")
    model, facts = checkpoint.load("sdpa")
    check, module = DecoderCheck(model), tracing.WithCache(model, _WAY_OUT)
    converted = _traced(module, module.sample, module.outputs, module.axes)
    _make_stateful(converted, module.pairs)
    checkpoint.save_settings(model, Path(target).parent)
    session.report(Progress("checking the export"))
    request, found = _saved(converted, target, dtype)
    return found | facts | {"export_error": check.error(graph.StatefulDecoder(request), dtype, _WAY_OUT)}


def plain(session: Session, target: str, dtype: str, sizes: dict[str, Any], segments: bool) -> dict[str, Any]:
    """Job: one forward call."""
    checkpoint = Checkpoint(session, "OpenVINO")
    samples = tracing.samples(session, checkpoint.source, sizes, segments)
    model, facts = checkpoint.load("sdpa")
    tracing.as_linear(model)
    trace = tracing.Trace(model, samples, {})
    converted = _traced(trace.module, samples[0], list(trace.expected[0]), trace.axes)
    checkpoint.save_settings(model, Path(target).parent)
    session.report(Progress("checking the export"))
    request, found = _saved(converted, target, dtype)
    tolerance = tracing.TOLERANCE * (1 if dtype == "float32" else 20)
    error = trace.error(lambda inputs: list(request.infer(feed(found["inputs"], inputs)).values()), _WAY_OUT, tolerance)
    return found | facts | {"export_error": error}

"""The side job that quantizes a graph.

It writes integer operators. The other form, with pairs of QuantizeLinear and DequantizeLinear around float
operators, runs in float32 unless an optimisation level fuses them.
"""

import hashlib
import json
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnxruntime.quantization import CalibrationMethod, QuantizationMode, QuantType
from onnxruntime.quantization.calibrate import TensorsData
from onnxruntime.quantization.onnx_model import ONNXModel
from onnxruntime.quantization.onnx_quantizer import ONNXQuantizer
from onnxruntime.quantization.quant_utils import add_infer_metadata

from steadybench.config.onnx import QUANTIZED_OPSET
from steadybench.config.onnx_quantization import OnnxQuantization, OnnxStatic
from steadybench.core.errors import Unsupported
from steadybench.engines.onnxruntime import artifacts, graph
from steadybench.engines.onnxruntime.patterns import scale_in_products
from steadybench.engines.onnxruntime.ranges import calibrate
from steadybench.engines.onnxruntime.selection import Selection, tidy
from steadybench.measure.session import Progress, Session

RANGES = "ranges.json"
_ONE_FILE = 2**30  # bytes; a protobuf holds twice that at most
Ranges = dict[str, tuple[float, float]]


def _refuse_unfit(path: str, facts: dict[str, Any]) -> None:
    if facts["quantized_nodes"]:
        raise Unsupported(f"{path} is already quantized. Use quantization=none, or its float32 file.")
    if facts["dtype"] != "float32":
        raise Unsupported(f"{path} is in {facts['dtype']}, and only float32 can be quantized. Use its float32 file.")
    if facts["opset"] < QUANTIZED_OPSET:
        raise Unsupported(
            f"{path} has opset {facts['opset']}, which lacks the int8 operators. Export at {QUANTIZED_OPSET} or later."
        )


def _prepared(path: str, scratch: Path) -> tuple[Path, dict[str, str]]:
    """A tidy copy with the type of each tensor, whose graph can be read without its weights."""
    model, copy = graph.read(path, weights=True), scratch / artifacts.MODEL
    origins = tidy(model)
    onnx.save(model, copy, save_as_external_data=True, location="weights")
    onnx.shape_inference.infer_shapes_path(copy)
    return copy, origins


def _ranges(session: Session, config: OnnxStatic, path: Path, chosen: Selection) -> tuple[Ranges, int]:
    """Also drops from the selection the nodes that calibration shows to be unfit."""
    tensors = [name for node in chosen.nodes for name in (*node.input, *node.output) if name]
    names = [name for name in dict.fromkeys(tensors) if name not in chosen.wiring.initializers]
    seen, count = calibrate(session, config, path, names)
    chosen.nodes = [node for node in chosen.nodes if node.output[0] in seen]  # the others compute shapes
    unbounded = {name for name, observer in seen.items() if not observer.is_bounded}
    if unfit := [node.name for node in chosen.nodes if not unbounded.isdisjoint((*node.input, *node.output))]:
        session.warn(
            "not_quantized",
            f"{len(unfit)} nodes, such as {unfit[0]}, stay in float32, because they met NaN or infinite values in "
            "calibration, as an attention mask holds. Exclude them with quantization.node_exclusion.",
        )
        chosen.nodes = [node for node in chosen.nodes if node.name not in unfit]
    return {name: observer.range() for name, observer in seen.items() if name not in unbounded}, count


def _quantized(path: Path, config: OnnxQuantization, chosen: Selection, bits: int, ranges: Ranges | None) -> Any:
    model = graph.read(path, weights=True)
    add_infer_metadata(model)
    names = {node.name for node in chosen.nodes}
    bounds = {name: tuple(np.array(end, np.float32) for end in ends) for name, ends in (ranges or {}).items()}
    quantized = ONNXQuantizer(
        model,
        per_channel=config.per_channel,
        reduce_range=bits < 8,
        mode=QuantizationMode.IntegerOps if ranges is None else QuantizationMode.QLinearOps,
        static=ranges is not None,
        weight_qType=QuantType.QInt8,
        activation_qType=QuantType.QUInt8,
        tensors_range=None if ranges is None else TensorsData(CalibrationMethod.MinMax, bounds),
        nodes_to_quantize=[],
        nodes_to_exclude={node.name for node in model.graph.node} - names,
        op_types_to_quantize={node.op_type for node in chosen.nodes},
        extra_options={"MatMulConstBOnly": ranges is None, "DefaultTensorType": onnx.TensorProto.FLOAT},
    ).quantize_model()
    scale_in_products(quantized)
    return quantized


def quantize(session: Session, folder: str, path: str, bits: int) -> None:
    """Job: fill a cache entry with the quantized form of the graph at `path`."""
    config = session.experiment.quantization
    assert isinstance(config, OnnxQuantization)
    session = replace(session, warnings=[])  # kept with the entry, and given again whenever it is used
    session.report(Progress("quantizing"))
    plain = graph.describe(path)
    _refuse_unfit(path, plain)
    made: dict[str, Any] = {"weight_bits": bits, "per_channel": config.per_channel}
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        prepared, origins = _prepared(path, Path(scratch))
        chosen, ranges = Selection(config, graph.read(prepared).graph, origins, path), None
        if isinstance(config, OnnxStatic) and chosen.nodes:
            ranges, count = _ranges(session, config, prepared, chosen)
            text = json.dumps(ranges, indent=1)
            Path(folder, RANGES).write_text(text)
            digest = hashlib.sha256(text.encode()).hexdigest()[:12]
            made["calibration"] = {"method": config.calibration.method, "samples": count, "ranges": digest}
            session.report(Progress("quantizing"))
        model = _quantized(prepared, config, chosen, bits, ranges)
    chosen.explain(session, model.graph)
    target = Path(folder, artifacts.MODEL)
    ONNXModel(model).topological_sort()
    onnx.save(model, target, save_as_external_data=plain["weight_bytes"] > _ONE_FILE, location="weights")
    artifacts.write_facts(folder, graph.describe(target) | made, session.warnings)

"""Integer products that scale their own 32-bit sums to float32, whatever the optimisation level."""

from typing import Any

import onnx
from onnxruntime.quantization.onnx_model import ONNXModel

from steadybench.engines.onnxruntime.patterns import Node, Wiring

_DOMAIN = "com.microsoft"


def _only_user(wiring: Wiring, node: Node | None, kind: str, outputs: set[str]) -> Node | None:
    users = wiring.after(node) if node and outputs.isdisjoint(node.output) else []
    return users[0] if [user.op_type for user in users] == [kind] else None


def _static(wiring: Wiring, node: Node, outputs: set[str]) -> tuple[list[str], list[Node]] | None:
    """Where a product goes on to float32 nodes alone, rounding it to 8 bits first would only lose accuracy."""
    restoring = _only_user(wiring, node, "DequantizeLinear", outputs)
    a, a_scale, a_zero, b, b_scale, b_zero = node.input[:6]
    return ([a, b, a_scale, b_scale, a_zero, b_zero], [restoring]) if restoring else None


def _dynamic(wiring: Wiring, node: Node, outputs: set[str]) -> tuple[list[str], list[Node]] | None:
    """The cast, the scaling and the bias each take a pass over the output, together a fifth of a call."""
    cast = _only_user(wiring, node, "Cast", outputs)
    scaling = _only_user(wiring, cast, "Mul", outputs)
    scales = [other for other in wiring.before(scaling) if other.op_type == "Mul"] if scaling else []
    if not (cast and scaling and len(scales) == 1):
        return None
    a, b, a_zero, b_zero = node.input
    inputs, replaced = [a, b, *scales[0].input, a_zero, b_zero], [scales[0], cast, scaling]
    if adding := _only_user(wiring, scaling, "Add", outputs):
        (bias,) = set(adding.input) - {scaling.output[0]} or {""}
        if bias in wiring.initializers and list(wiring.initializers[bias].dims) == wiring.initializers[b].dims[-1:]:
            return [*inputs, bias], [*replaced, adding]
    return inputs, replaced


def scale_in_products(model: Any) -> None:
    wiring, outputs = Wiring(model.graph), {value.name for value in model.graph.output}
    for node in wiring.of("QLinearMatMul", "MatMulInteger"):
        if found := (_static if node.op_type == "QLinearMatMul" else _dynamic)(wiring, node, outputs):
            inputs, replaced = found
            node.op_type, node.domain = "MatMulIntegerToFloat", _DOMAIN
            node.input[:], node.output[:] = inputs, replaced[-1].output
            for other in replaced:
                model.graph.node.remove(other)
    if all(entry.domain != _DOMAIN for entry in model.opset_import):
        model.opset_import.append(onnx.helper.make_opsetid(_DOMAIN, 1))
    ONNXModel(model).clean_initializers()

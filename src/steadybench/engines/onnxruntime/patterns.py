"""Parts of a graph found by their shape, since names vary: those that quantize badly, and those that can be fused."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import onnx
from onnxruntime.quantization.onnx_model import ONNXModel

Node = Any
_DOMAIN = "com.microsoft"
_FARTHEST = 8  # nodes; no pattern is longer


class Wiring:
    """Which node feeds which. Nodes are in the order in which they run, and each has a name of its own."""

    def __init__(self, graph: Any) -> None:
        self.nodes: list[Node] = list(graph.node)
        self.initializers = {tensor.name: tensor for tensor in graph.initializer}
        self.varying = {value.name for value in graph.input} - self.initializers.keys()  # all else is constant
        self.outputs = {value.name for value in graph.output}
        self._producer = {name: node for node in self.nodes for name in node.output}
        self._consumers: dict[str, list[Node]] = defaultdict(list)
        for node in self.nodes:
            for name in node.input:
                self._consumers[name].append(node)
            if not self.varying.isdisjoint(node.input):
                self.varying.update(node.output)

    def of(self, *kinds: str) -> list[Node]:
        return [node for node in self.nodes if node.op_type in kinds]

    def before(self, node: Node) -> list[Node]:
        return [self._producer[name] for name in node.input if name in self._producer]

    def after(self, node: Node) -> list[Node]:
        return [consumer for name in node.output for consumer in self._consumers[name]]

    def only_user(self, node: Node | None, kind: str) -> Node | None:
        users = self.after(node) if node and self.outputs.isdisjoint(node.output) else []
        return users[0] if [user.op_type for user in users] == [kind] else None

    def has_constant(self, node: Node) -> bool:
        return not self.varying.issuperset(node.input)

    def is_bias(self, node: Node) -> bool:
        return node.op_type == "Add" and self.has_constant(node)


def _next(nodes: Iterable[Node], step: Callable[[Node], list[Node]], *kinds: str) -> list[Node]:
    return list({other.name: other for node in nodes for other in step(node) if other.op_type in kinds}.values())


def _run(start: Node, step: Callable[[Node], list[Node]], *kinds: str) -> list[Node]:
    """A node, and those reached from it through nodes of these kinds alone."""
    found, edge = [start], [start]
    for _ in range(_FARTHEST):
        edge = _next(edge, step, *kinds)
        found += edge
    return found


def layernorm(wiring: Wiring) -> Iterator[Node]:
    """From the mean to the scale and shift, around a root of a mean plus epsilon. RMS norms are the same."""
    yield from (node for node in wiring.nodes if "LayerNorm" in node.op_type)
    for root in wiring.of("Sqrt"):
        epsilon = _next([root], wiring.before, "Add")
        for mean in _next(epsilon, wiring.before, "ReduceMean"):
            scaling = _run(root, wiring.after, "Div", "Reciprocal", "Mul", "Cast")
            yield from (*epsilon, *_run(mean, wiring.before, "Pow", "Sub", "ReduceMean"), *scaling)
            yield from filter(wiring.is_bias, _next(scaling, wiring.after, "Add"))


def gelu(wiring: Wiring) -> Iterator[Node]:
    """The exact form and the one with tanh, from the bias before it to the last product."""
    for centre in wiring.of("Erf", "Tanh", "Gelu", "FastGelu", "BiasGelu"):
        plus_one = list(filter(wiring.is_bias, _next([centre], wiring.after, "Add")))
        if plus_one or centre.op_type != "Tanh":
            yield from _run(centre, wiring.before, "Div", "Mul", "Pow", "Add", "Reshape")
        for node in plus_one:
            yield from _run(node, wiring.after, "Mul")


def gather(wiring: Wiring) -> Iterator[Node]:
    """Embedding tables, and the sums and scalings of what they give."""
    embedded: set[str] = set()
    for node in wiring.nodes:
        looks_up = node.op_type == "Gather" and node.input[0] in wiring.initializers
        varying = wiring.varying.intersection(node.input)
        if looks_up or (node.op_type in ("Add", "Mul") and varying and varying <= embedded):
            embedded.update(node.output)
            yield node


def softmax(wiring: Wiring) -> Iterator[Node]:
    """Attention itself: the scores, their scale and mask, the softmax, and the product with the values."""
    for centre in wiring.of("Softmax"):
        scores = _run(centre, wiring.before, "Add", "Mul", "Div", "Sub", "Where", "Cast", "Tanh")
        weights = _run(centre, wiring.after, "Cast", "Where", "Identity")
        products = _next(scores, wiring.before, "MatMul") + _next(weights, wiring.after, "MatMul")
        yield from (*scores, *weights, *(node for node in products if not wiring.has_constant(node)))


def residual(wiring: Wiring) -> Iterator[Node]:
    """Any other sum of two activations, and the bias that a branch adds just before it."""
    others = {node.name for pattern in (gelu, gather, softmax) for node in pattern(wiring)}
    for node in wiring.of("Add"):
        if node.name not in others and not wiring.has_constant(node):
            yield node
            for bias in filter(wiring.is_bias, _next(_run(node, wiring.before, "Reshape"), wiring.before, "Add")):
                if _next([bias], wiring.before, "MatMul"):
                    yield bias


FINDERS = {pattern.__name__: pattern for pattern in (layernorm, gelu, residual, gather, softmax)}


def _static(wiring: Wiring, node: Node) -> tuple[list[str], list[Node]] | None:
    """Where a product goes on to float32 nodes alone, rounding it to 8 bits first would only lose accuracy."""
    restoring = wiring.only_user(node, "DequantizeLinear")
    a, a_scale, a_zero, b, b_scale, b_zero = node.input[:6]
    return ([a, b, a_scale, b_scale, a_zero, b_zero], [restoring]) if restoring else None


def _dynamic(wiring: Wiring, node: Node) -> tuple[list[str], list[Node]] | None:
    """The cast, the scaling and the bias each take a pass over the output, together a fifth of a call."""
    cast = wiring.only_user(node, "Cast")
    scaling = wiring.only_user(cast, "Mul")
    scales = [other for other in wiring.before(scaling) if other.op_type == "Mul"] if scaling else []
    if not (cast and scaling and len(scales) == 1):
        return None
    a, b, a_zero, b_zero = node.input
    inputs, replaced = [a, b, *scales[0].input, a_zero, b_zero], [scales[0], cast, scaling]
    if adding := wiring.only_user(scaling, "Add"):
        (bias,) = set(adding.input) - {scaling.output[0]} or {""}
        if bias in wiring.initializers and list(wiring.initializers[bias].dims) == wiring.initializers[b].dims[-1:]:
            return [*inputs, bias], [*replaced, adding]
    return inputs, replaced


def scale_in_products(model: Any) -> None:
    """Make integer products scale their own 32-bit sums to float32, whatever the optimisation level."""
    wiring = Wiring(model.graph)
    for node in wiring.of("QLinearMatMul", "MatMulInteger"):
        if found := (_static if node.op_type == "QLinearMatMul" else _dynamic)(wiring, node):
            inputs, replaced = found
            node.op_type, node.domain = "MatMulIntegerToFloat", _DOMAIN
            node.input[:], node.output[:] = inputs, replaced[-1].output
            for other in replaced:
                model.graph.node.remove(other)
    if all(entry.domain != _DOMAIN for entry in model.opset_import):
        model.opset_import.append(onnx.helper.make_opsetid(_DOMAIN, 1))
    ONNXModel(model).clean_initializers()

"""Which nodes are quantized, and what to tell the user of those that are not."""

import difflib
import math
from collections import Counter
from typing import Any

from onnxruntime.quantization.onnx_model import ONNXModel

from steadybench.config.onnx_quantization import DYNAMIC_OPERATORS, PATTERNS, OnnxQuantization, OnnxStatic
from steadybench.core.errors import Unsupported
from steadybench.engines.onnxruntime.patterns import FINDERS, Node, Wiring
from steadybench.measure.session import Session

_OPERATORS = "quantization.operators_to_quantize"


def tidy(model: Any) -> dict[str, str]:
    """Give every node a name of its own and its weights directly, and make each Gemm a MatMul and an Add.

    Returns the name that each node had in the file, by its name now.
    """
    graph, taken = model.graph, set[str]()
    initializers = {tensor.name for tensor in graph.initializer}
    twins = {n.output[0]: n.input[0] for n in graph.node if n.op_type == "Identity" and n.input[0] in initializers}
    origins: dict[str, str] = {}
    for index, node in enumerate(graph.node):
        node.input[:] = [twins.get(name, name) for name in node.input]
        given = node.name
        if not given or given in taken:
            node.name = f"{given or node.op_type}_{index}_{len(graph.node)}"
        taken.add(node.name)
        parts = ("", "_MatMul", "_Add") if node.op_type == "Gemm" else ("",)
        origins |= {node.name + part: given for part in parts}
    ONNXModel(model).replace_gemm_with_matmul()
    return origins


class Selection:
    def __init__(self, config: OnnxQuantization, graph: Any, origins: dict[str, str], file: str) -> None:
        self._config, self._origins, self._file = config, origins, file
        self.wiring = Wiring(graph)
        self._static = isinstance(config, OnnxStatic)
        self._operators = [name for name in config.operators_to_quantize if self._static or name in DYNAMIC_OPERATORS]
        self._excluded = {node.name: entry for entry in config.node_exclusion for node in self._matching(entry)}
        self.nodes = [
            node
            for node in self.wiring.nodes
            if any(self._is(node, operator) for operator in self._operators)
            and node.name not in self._excluded
            and not self.wiring.varying.isdisjoint(node.input)
            # The model's answer is not rounded to 256 values. A MatMul there gives floats anyway.
            and (node.op_type == "MatMul" or not self._static or self.wiring.outputs.isdisjoint(node.output))
        ]

    def _is(self, node: Node, operator: str) -> bool:
        was_gemm = node.op_type == "MatMul" and node.name == f"{self._origins.get(node.name)}_MatMul"
        return bool(node.op_type == operator or (operator == "Gemm" and was_gemm))

    def _matching(self, entry: str) -> list[Node]:
        if entry in FINDERS:
            return list(FINDERS[entry](self.wiring))
        if found := [node for node in self.wiring.nodes if self._origins.get(node.name) == entry]:
            return found
        nearest = difflib.get_close_matches(entry, {*PATTERNS, *self._origins.values()}, n=1)
        guess = f"Did you mean {nearest[0]}? " if nearest else ""
        raise Unsupported(
            f"quantization.node_exclusion: no node is named {entry}. {guess}"
            f"Give the name of a node in {self._file}, or a pattern: {', '.join(PATTERNS)}."
        )

    def explain(self, session: Session, quantized: Any) -> None:
        """Compare with the graph that came out. Refuses one in which nothing changed."""
        left = {(node.name, node.op_type, *node.input) for node in quantized.node}
        done = [node for node in self.nodes if (node.name, node.op_type, *node.input) not in left]
        reasons = [self._why_not(name) for name in self._operators if not any(self._is(n, name) for n in done)]
        if not done:
            raise Unsupported(
                f"Nothing would be quantized: {'; '.join(reasons)}. Change {_OPERATORS} or quantization.node_exclusion."
            )
        for reason in reasons if self._config.changed("operators_to_quantize") else ():
            session.warn("not_quantized", f"Not all of {_OPERATORS} was quantized: {reason}.")
        weights: Counter[str] = Counter()
        for node in self.wiring.of("Conv", "MatMul"):
            if tensor := self.wiring.initializers.get(node.input[1]):
                weights[node.op_type] += math.prod(tensor.dims)
        if weights["Conv"] > weights["MatMul"] and "Conv" not in self._operators:
            session.warn(
                "not_quantized",
                f"Most of this model's weights are in Conv, which stays in float32. Add it to {_OPERATORS}.",
            )
        if self._config.per_channel:
            scaled = {"MatMul", "Conv"} if self._static else {"MatMul"}
            if whole := sorted({node.op_type for node in done} & ({"Conv", "Gather"} - scaled)):
                session.note("quantization.per_channel", f"ONNX Runtime gives {' and '.join(whole)} one scale here")

    def _why_not(self, operator: str) -> str:
        nodes = [node for node in self.wiring.nodes if self._is(node, operator)]
        if not nodes:
            return f"the graph has no {operator}"
        if entries := sorted({self._excluded[node.name] for node in nodes if node.name in self._excluded}):
            return f"every {operator} that could be is excluded by {', '.join(entries)}"
        return f"ONNX Runtime can quantize no {operator} of this graph"

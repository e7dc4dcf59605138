"""Reading an IR, and running a decoder whose cache is the state of its request."""

import math
import re
from collections import Counter
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from steadybench.core.errors import PointFailure, Unsupported, cause, missing_package
from steadybench.engines.common.decoding import Decoder, positions
from steadybench.hf.tasks.inputs import Array

if not find_spec("openvino"):
    raise missing_package("backend=openvino", "openvino", "openvino")

import openvino as ov
import openvino.opset13 as ops

_SMALLEST_WEIGHT = 256  # numbers; smaller constants are shapes and scalars
_CARRIERS = ("Convert", "Subtract", "Multiply", "Reshape")  # between packed weights and their product
version = ov.get_version


@cache
def core() -> Any:
    """The process's only one, which is never freed.

    With AVX-512, each installs a stack for signals and puts the previous one back when it is freed. Two that are freed
    out of turn leave a freed stack in place, and the next Ctrl-C is a segmentation fault.
    """
    return ov.Core()


def plain(value: Any) -> Any:
    """A property's value, with an element type as its name."""
    return value.get_type_name() if isinstance(value, ov.Type) else value


def words(error: Exception) -> str:
    """OpenVINO puts its places in the source before the reason."""
    lines = [line for line in str(error).splitlines() if line.strip() and not line.startswith(("Exception", "Check "))]
    return cause(Exception(" ".join(lines)) if lines else error)


def read(path: Path) -> Any:
    """The weights are mapped, and not read."""
    try:
        return core().read_model(path)
    except RuntimeError as error:
        if re.search("unsupported opset|Cannot create|doesn't contain the operation", str(error)):
            raise Unsupported(
                f"OpenVINO {ov.get_version()} lacks an operator of {path}: {words(error)}. Upgrade openvino."
            ) from error
        raise PointFailure(
            f"OpenVINO cannot read {path}: {words(error)}. It or its .bin file may be cut short, or a Git LFS pointer. "
            "Fetch or convert it again."
        ) from error


def _consumer(node: Any) -> Any:
    return next(iter(node.output(0).get_target_inputs())).get_node()


def _unpackers(weight: Any) -> set[str]:
    """The constants that unpack a weight, such as its scales."""
    helpers, node = set(), _consumer(weight)
    while node.get_type_name() in _CARRIERS:
        for other in node.input_values()[1:]:
            source = other.get_node()
            helpers.add((source.input_value(0).get_node() if source.get_type_name() == "Convert" else source).name)
        node = _consumer(node)
    return helpers


def describe(model: Any) -> dict[str, Any]:
    nodes = model.get_ordered_ops()
    constants = [node for node in nodes if node.get_type_name() == "Constant"]
    large = [node for node in constants if math.prod(node.shape) >= _SMALLEST_WEIGHT]
    helpers: set[str] = set()
    for node in (node for node in large if node.get_element_type().bitwidth <= 8):
        helpers |= _unpackers(node)
    weights = [node for node in large if node.name not in helpers]
    types = Counter(node.get_element_type().get_type_name() for node in weights if len(node.shape) > 1)
    narrow = [node for node in weights if node.get_element_type().bitwidth < 8]
    tables = [node for node in weights if len(node.shape) == 2 and _consumer(node).get_type_name() == "Gather"]
    rows = min((table.shape[0] for table in tables), default=None)
    return {
        "inputs": {
            port.any_name: {
                "dtype": port.element_type.to_dtype().name,
                "shape": [axis.get_length() if axis.is_static else None for axis in port.partial_shape],
                "rows": rows if port.any_name == "input_ids" else None,
            }
            for port in model.inputs
        },
        "has_cache": bool(model.get_variables()),
        "weight_bytes": sum(node.get_byte_size() for node in constants),
        "parameters": sum(math.prod(node.shape) for node in weights),
        "tensor_types": dict(types.most_common()),
        "group_sizes": sorted({node.shape[2] for node in narrow if len(node.shape) == 3}),
    }


def integers(facts: dict[str, Any]) -> str | None:
    """The narrowest kind of quantized weights that it has."""
    kinds = {"u4": "int4", "i4": "int4", "nf4": "nf4", "u8": "int8", "i8": "int8"}
    return next((name for kind, name in kinds.items() if kind in facts["tensor_types"]), None)


def keep_last_logits(model: Any) -> None:
    """Have the head work on a prompt's last token alone, as transformers and OpenVINO GenAI do."""
    node = model.output("logits").get_node().input_value(0).get_node()
    while node.get_type_name() in ("Add", "Multiply", "Divide", "Tanh", "Convert"):
        node = node.input_value(0).get_node()
    if node.get_type_name() == "MatMul" and len(node.get_input_partial_shape(0)) == 3:
        last = ops.slice(node.input_value(0), [-1], [np.iinfo(np.int64).max], [1], [1])
        node.input(0).replace_source_output(last.output(0))
        model.validate_nodes_and_infer_types()


def logits_through_cache(request: Any, arrays: dict[str, Array]) -> Array:
    """Of every token. A call from an empty state reads no stored keys and values, and so would hide their rounding."""
    first = {name: array[:, :1] if array.ndim == 2 else array for name, array in arrays.items()}
    rest = {name: it[:, 1:] if it.ndim == 2 and name != "attention_mask" else it for name, it in arrays.items()}
    request.reset_state()
    return np.concatenate([request.infer(part)["logits"] for part in (first, rest)], 1, dtype=np.float32)


class StatefulDecoder(Decoder):
    def __init__(self, request: Any) -> None:
        self._request = request
        self._types = {port.any_name: port.element_type.to_dtype() for port in request.model_inputs}

    def _run(self, **arrays: Array) -> Array:
        for name, array in arrays.items():
            if name in self._types:
                self._request.set_tensor(name, ov.Tensor(np.ascontiguousarray(array, self._types[name])))
        self._request.infer(share_outputs=True)
        return self._request.get_tensor("logits").data[:, -1]  # type: ignore[no-any-return]

    def start(self, ids: Array, mask: Array, new_tokens: int) -> Array:
        self._request.reset_state()
        self._mask, self._length = np.pad(mask, ((0, 0), (0, new_tokens)), constant_values=1), mask.shape[1]
        self._positions = positions(self._mask)
        rows = np.arange(len(ids))
        return self._run(input_ids=ids, attention_mask=mask, position_ids=positions(mask), beam_idx=rows)

    def step(self, tokens: Array) -> Array:
        end = self._length = self._length + 1
        mask, places = self._mask[:, :end], self._positions[:, end - 1 : end]
        return self._run(input_ids=tokens[:, None], attention_mask=mask, position_ids=places)

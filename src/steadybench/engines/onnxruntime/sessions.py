"""Opening a file in ONNX Runtime on the provider that was asked for, and on no other."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort
import torch

from steadybench.core.errors import PointFailure, Unsupported
from steadybench.engines.pytorch.base import cause
from steadybench.hf.tasks.inputs import Inputs

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
# The CUDA provider leaves arithmetic on shapes to the CPU on purpose. These are the real work.
_HEAVY = ("MatMul", "Gemm", "Conv", "Attention", "Softmax", "Normalization", "Quantize", "QLinear")


def require_provider(device: torch.device) -> None:
    if device.type == "cuda" and CUDA not in ort.get_available_providers():
        raise Unsupported(
            "This build of onnxruntime has no CUDA provider. Set backend.device=cpu, or replace it: "
            "pip uninstall onnxruntime && pip install onnxruntime-gpu"
        )


def options(level: int = 0, inter_op_threads: int | None = None, arena: bool = True) -> Any:
    """It runs as many threads as PyTorch would, so that the two backends compare, and both obey the same limits."""
    chosen = ort.SessionOptions()
    chosen.graph_optimization_level = ort.GraphOptimizationLevel(level)
    chosen.enable_cpu_mem_arena = chosen.enable_mem_pattern = arena
    chosen.intra_op_num_threads = torch.get_num_threads()
    chosen.inter_op_num_threads = inter_op_threads or 1
    if chosen.inter_op_num_threads > 1:
        chosen.execution_mode = ort.ExecutionMode.ORT_PARALLEL
    # Idle threads would go on spinning after a call, and take cores from the other side of a gate.
    chosen.add_session_config_entry("session.force_spinning_stop", "1")
    return chosen


def start(model: Path, chosen: Any, device: torch.device | None = None) -> Any:
    providers: list[Any] = [CPU]
    if device and device.type == "cuda":
        providers.insert(0, (CUDA, {"device_id": device.index or 0, "use_tf32": 0}))
        chosen.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    try:
        session = ort.InferenceSession(model, chosen, providers, enable_fallback=0)
    except Exception as error:
        if isinstance(error, MemoryError) or "alloc" in str(error):
            raise
        raise PointFailure(
            f"ONNX Runtime {ort.__version__} cannot load {model}: {cause(error)}. Try another backend.opset or a lower "
            "backend.optimization_level; a ready file may need a newer onnxruntime."
        ) from error
    if len(providers) > 1:
        refuse_fallback(session)
    return session


def refuse_fallback(session: Any) -> None:
    if session.get_providers()[0] != CUDA:
        raise PointFailure(
            "ONNX Runtime could not start its CUDA provider and fell back to the CPU. The worker's log says why; most "
            "often onnxruntime-gpu was built for another CUDA or cuDNN. Install the matching build, or set "
            "backend.device=cpu."
        )
    parts = [part for part in session.get_provider_graph_assignment_info() if part.ep_name != CUDA]
    kinds = {node.op_type for part in parts for node in part.get_nodes()}
    if heavy := sorted(kind for kind in kinds if any(word in kind for word in _HEAVY)):
        raise PointFailure(
            f"The CUDA provider cannot run {', '.join(heavy)} in this graph, so that work would fall back to the CPU. "
            "Set backend.device=cpu, or use a graph in float32 or float16."
        )


def feed(declared: dict[str, Any], given: Inputs) -> Inputs:
    """The graph's inputs in its own dtypes. Those that a transformers model makes for itself are made here."""
    arrays = {}
    for name, spec in declared.items():
        array = given[name] if name in given else implied(name, spec["shape"], given)
        shape = spec["shape"]
        fits = len(shape) == array.ndim and all(a in (None, b) for a, b in zip(shape, array.shape, strict=True))
        if shape and not fits:
            taken = " × ".join(str(size or "any") for size in shape)
            raise Unsupported(
                f"The graph takes {name} of the shape {taken}, not {' × '.join(map(str, array.shape))}. Ask for that "
                "batch size and length, or use a file with dynamic axes."
            )
        arrays[name] = np.asarray(array, spec["dtype"], order="C")
    return arrays


def implied(name: str, shape: list[int | None], given: Inputs) -> np.ndarray:
    if (tokens := given.get("input_ids")) is not None:
        if name == "token_type_ids":
            return np.zeros_like(tokens)
        if name == "attention_mask":
            return np.ones_like(tokens)
        if name == "position_ids":
            return np.broadcast_to(np.arange(tokens.shape[-1]), tokens.shape)
        if name.startswith("past_key_values"):  # an empty cache
            return np.zeros([len(tokens), *(size or 0 for size in shape[1:])])
        if name == "use_cache_branch":
            return np.zeros(1)
    if name == "attention_mask":  # of clips with no padding
        return np.ones(next(iter(given.values())).shape[:2], np.int64)
    raise Unsupported(
        f"The graph needs an input named {name}, and this model's task gives {', '.join(given)}. Check that the file "
        "belongs to backend.model, and check backend.task."
    )


def bound(session: Any, arrays: Inputs, device: torch.device) -> Callable[[], Any]:
    """One call. On a GPU the inputs are copied to it now, and the outputs stay there."""
    if device.type == "cpu":
        return partial(session.run, [output.name for output in session.get_outputs()], arrays)
    return on_device(session, arrays, device)


def on_device(session: Any, arrays: Inputs, device: torch.device) -> Callable[[], Any]:
    binding, place = session.io_binding(), (device.type, device.index or 0)
    for name, array in arrays.items():
        binding.bind_ortvalue_input(name, ort.OrtValue.ortvalue_from_numpy(array, *place))
    for output in session.get_outputs():
        binding.bind_output(output.name, *place)

    def call() -> Any:
        session.run_with_iobinding(binding)
        return binding

    return call

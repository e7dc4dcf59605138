"""Running real examples through the float32 graph, to find the range of each activation."""

from pathlib import Path
from typing import Any

import onnx

from steadybench.config.onnx_quantization import OnnxStatic
from steadybench.config.schema import locate
from steadybench.engines.onnxruntime import graph, ranges, sessions
from steadybench.hf.data import calibration
from steadybench.hf.tasks.registry import choose_task
from steadybench.measure.session import Progress, Session


def _exposing(path: Path, names: list[str]) -> Any:
    """A session that also gives these tensors."""
    model = graph.read(path)
    present = {value.name for value in model.graph.output}
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names if name not in present)
    exposed = path.with_name("exposed.onnx")  # beside the weights
    onnx.save(model, exposed)
    options = sessions.options()
    # Both would keep a block for each length of example.
    options.enable_cpu_mem_arena = options.enable_mem_pattern = False
    return sessions.start(exposed, options)


def calibrate(
    session: Session, config: OnnxStatic, task: str, path: Path, names: list[str]
) -> tuple[dict[str, ranges.MinMax], int]:
    """What was seen of each of the named tensors that holds floats, and the number of examples."""
    source = locate(session.experiment.model.implementation)(session)
    count, done = config.calibration.num_calibration_samples, 0
    examples = calibration.batches(
        session, source, choose_task(source, task), config.examples(session.experiment), count
    )
    declared, runtime = graph.describe(path)["inputs"], _exposing(path, names)
    floats = {output.name for output in runtime.get_outputs() if output.type == "tensor(float)"}
    seen = {name: ranges.observer(config.calibration) for name in names if name in floats}
    for inputs in examples:
        session.report(Progress("calibrating", done, count, f"{done} of {count} examples"))
        for observer, values in zip(
            seen.values(), runtime.run(list(seen), sessions.feed(declared, inputs)), strict=False
        ):
            observer.see(values)
        done += 1
    return seen, done

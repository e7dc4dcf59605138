"""Whether a tradeoff can run: its packages, and the model's inputs, told before any weights are fetched."""

from importlib.util import find_spec

from steadybench.config.scenario import InputShapes
from steadybench.config.schema import locate
from steadybench.core.errors import missing_package
from steadybench.hf.tasks.inputs import InputMaker
from steadybench.measure.session import Progress, Session


def check(session: Session, lengths: list[int | None]) -> None:
    """Job. Raises Unsupported."""
    if absent := [package for package in ("onnxruntime", "onnx") if not find_spec(package)]:
        raise missing_package("bench tradeoff", " ".join(absent), "onnx")
    session.report(Progress("checking the model"))
    source = locate(session.experiment.model.implementation)(session)
    for length in lengths:
        InputMaker(session, source, InputShapes(sequence_length=length), 0).make()

"""Whether a model takes inputs of some sizes, told from its config before any weights are fetched."""

from steadybench.config.schema import locate
from steadybench.config.shapes import InputShapes
from steadybench.runtime.tasks.inputs import InputMaker
from steadybench.runtime.tasks.registry import choose_task
from steadybench.session import Progress, Session


def check(session: Session, lengths: list[int | None]) -> None:
    """Job. Raises Unsupported."""
    session.report(Progress("checking the model"))
    source = locate(session.experiment.model.implementation)(session)
    task = choose_task(source, session.experiment.backend.task)
    for length in lengths:
        InputMaker(session, source, InputShapes(sequence_length=length), 0).make(task)

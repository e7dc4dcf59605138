"""Which library a checkpoint is run as: the one in `backend.library`, or else the one whose files it has."""

from dataclasses import replace

from steadybench.config.libraries import PIPELINE, runs_as_shipped
from steadybench.core.errors import PointFailure, Unsupported
from steadybench.hf.libraries.pipelines import PipelineSubject, repository
from steadybench.hf.libraries.sentences import SentenceEncoder, modules_of
from steadybench.hf.libraries.timm import Timm
from steadybench.hf.models.hub import read_json
from steadybench.hf.models.pretrained import Pretrained
from steadybench.hf.subject import TransformersSubject
from steadybench.measure.engine import Subject
from steadybench.measure.session import Session


class _IsPipeline(Unsupported):
    """It ends any job but a scenario's, which has another subject to turn to."""

    def __init__(self, session: Session) -> None:
        name = session.experiment.backend.model
        super().__init__(f"{name} is a diffusers pipeline, which can only be timed, under backend=pytorch.")


def source_of(session: Session) -> Pretrained:
    backend = session.experiment.backend
    if backend.library == "diffusers":
        raise _IsPipeline(session)
    try:
        plain = Pretrained(session)
    except PointFailure as failure:
        # One with a cause is the hub's, and asking again would end the same way.
        if not failure.__cause__ and repository(replace(session, warnings=[])).file(PIPELINE):
            raise _IsPipeline(session) from None
        raise
    settings = read_json(plain.checkpoint.file("config.json"))
    if "_diffusers_version" in settings and plain.checkpoint.file(PIPELINE):  # older ones keep a denoiser at the top
        raise _IsPipeline(session)
    # What reading the files has to say has been said.
    said = len(session.warnings)
    if "pretrained_cfg" in settings and backend.library != "sentence-transformers":
        source: Pretrained = Timm(session)
    elif backend.library == "timm":
        raise Unsupported(f"backend.library=timm, but {plain.name} was not saved by timm. Remove the key.")
    elif runs_as_shipped(session.experiment, "sentence-transformers") and (
        backend.library or (backend.task in (None, "feature-extraction") and modules_of(plain))
    ):
        source = SentenceEncoder(session)
    else:
        return plain
    del session.warnings[said:]
    return source


def subject_of(session: Session) -> Subject:
    try:
        return TransformersSubject(session)
    except _IsPipeline:
        return PipelineSubject(session)

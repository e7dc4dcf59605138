"""The checkpoint that `backend.draft_model` names."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from steadybench.config.experiment import Experiment
from steadybench.config.pytorch import PyTorchConfig
from steadybench.core.errors import SteadybenchError
from steadybench.hf.models.pretrained import Pretrained
from steadybench.measure.session import Session

# The model's other loader arguments describe its own repository or its own config.
_SHARED = ("token", "cache_dir", "local_files_only", "force_download", "trust_remote_code")


@contextmanager
def about_the_draft() -> Iterator[None]:
    """What goes wrong inside speaks of "the model", so the message must say which."""
    try:
        yield
    except SteadybenchError as error:
        error.args = (f"backend.draft_model: {error}",)
        raise


def open_draft(session: Session) -> Pretrained | None:
    spec = session.experiment.backend
    if not (isinstance(spec, PyTorchConfig) and spec.draft_model):
        return None
    kwargs = {key: value for key, value in spec.model_kwargs.items() if key in _SHARED}
    backend = {"model": spec.draft_model, "model_kwargs": kwargs, "no_weights": spec.no_weights, "seed": spec.seed}
    with about_the_draft():
        return Pretrained(replace(session, experiment=Experiment.from_dict({"backend": backend})))

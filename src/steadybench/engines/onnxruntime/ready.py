"""Models that come as a ready `.onnx` file."""

import hashlib
import os
import posixpath
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import transformers

from steadybench.core.errors import PointFailure, Unsupported
from steadybench.hf.models.hub import Repository
from steadybench.hf.models.pretrained import Pretrained
from steadybench.hf.models.source import Source
from steadybench.hf.tasks.inputs import KEY, InputMaker, Inputs
from steadybench.hf.tasks.text import LONG
from steadybench.measure.session import Session

_IMAGE_AXES = (("num_channels", 3), ("height", 224), ("width", 224))


class ReadyFile:
    """`backend.onnx_file`: a path, or else a file of the model's own folder or repository."""

    def __init__(self, session: Session, files: Repository | None) -> None:
        self._session = session
        self._file_name: str = getattr(session.experiment.backend, "onnx_file", "")
        self._files = None if os.path.isfile(self._file_name) else files

    @cached_property
    def path(self) -> Path:
        if not self._files:
            return Path(self._file_name).absolute()
        found = None if self._file_name.startswith(("/", "../")) else self._files.file(self._file_name)
        if found is None and "/" not in self._file_name and (found := self._files.file(f"onnx/{self._file_name}")):
            self._file_name = f"onnx/{self._file_name}"
        if found is None:
            raise Unsupported(
                f"The ONNX file {self._file_name} was not found, neither from the current folder nor in "
                f"{self._files.name}. Check the path; on the hub it is often onnx/model.onnx."
            )
        return found.absolute()

    @cached_property
    def facts(self) -> dict[str, Any]:
        facts: dict[str, Any] = self._session.aside(f"{__package__}.graph.inspect", path=str(self.path))
        for name in facts["data_files"]:
            if self._files:
                self._files.file(posixpath.join(posixpath.dirname(self._file_name), name))
            if not (self.path.parent / name).is_file():
                raise PointFailure(f"{self.path} keeps weights in the file {name}, which is missing. Put it beside it.")
        return facts

    def fingerprint(self) -> str:
        if self._files and not self._files.is_local:
            return f"{self._files.revision} {self._file_name}"
        paths = [self.path, *(self.path.parent / name for name in self.facts["data_files"])]
        stamps = [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in paths]
        return hashlib.sha256(repr(stamps).encode()).hexdigest()[:40]


class WithGraph(ReadyFile, Pretrained):
    """The checkpoint gives the config and the tokenizer. Its own weights need not exist."""

    def __init__(self, session: Session) -> None:
        Pretrained.__init__(self, session)
        ReadyFile.__init__(self, session, self.adapter.files if self.adapter else self.checkpoint)
        if self.adapter:
            session.warn(
                "adapter_skipped",
                f"{self._file_name} runs as it is, so the adapter {self.adapter.name} counts only if the file was "
                "exported with it. To export it now, name the model and not the file.",
            )

    def fingerprint(self) -> str:
        return f"{Pretrained.fingerprint(self)} {ReadyFile.fingerprint(self)}"


class GraphAlone(ReadyFile, Source):
    """A file with no config. It passes for a model without a head, and makes its inputs from what it declares."""

    def __init__(self, session: Session) -> None:
        Source.__init__(self, session)
        ReadyFile.__init__(self, session, None)
        self.name = self._file_name

    @cached_property
    def config(self) -> Any:
        return transformers.PreTrainedConfig(architectures=["Model"], model_type="onnx")

    def instantiate(self, model_class: Any, **kwargs: Any) -> Any:
        raise Unsupported(f"{self.name} has no PyTorch model. Name its checkpoint as backend.model.")

    def remote_class(self, auto_name: str) -> str | None:
        return "Model" if auto_name == "AutoModel" or self._session.experiment.backend.task else None

    def model_class(self, auto_name: str) -> Any:
        return transformers.PreTrainedModel

    def own_inputs(self, maker: InputMaker) -> Inputs:
        inputs = {}
        for name, spec in self.facts["inputs"].items():
            if name in ("token_type_ids", "position_ids", "use_cache_branch") or name.startswith("past_key_values"):
                continue  # the backend makes these
            shape = self._shape(maker, spec["shape"])
            if "mask" in name and len(shape) == 2:
                inputs[name] = maker.mask(*shape)
            elif "float" in spec["dtype"]:
                inputs[name] = maker.noise(*shape)
            else:
                inputs[name] = np.asarray(maker.random.integers(spec["rows"] or 2, size=shape))
        return inputs

    def _shape(self, maker: InputMaker, declared: list[int | None]) -> list[int]:
        """The first axis is taken for the batch. Four axes are an image; any other dynamic axis is the length."""
        if not declared:
            return []
        if declared[0] not in (None, maker.rows):
            raise Unsupported(f"{self.name} takes batches of {declared[0]} only. Set {KEY}batch_size={declared[0]}.")
        shape = [maker.rows]
        for axis, size in enumerate(declared[1:]):
            key, usual = _IMAGE_AXES[axis] if len(declared) == 4 else ("sequence_length", LONG)
            if size is None:
                size = maker.shapes[key] = maker.asked(key) or usual
            elif len(declared) == 4:
                maker.fixed(key, size)
            shape.append(size)
        return shape

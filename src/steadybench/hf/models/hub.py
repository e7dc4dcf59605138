"""Finding a checkpoint's files, in a folder or on the hub, so that no download falls inside the load time."""

import hashlib
import io
import json
import os
import threading
import time
from pathlib import Path
from typing import Any

from huggingface_hub import errors, hf_hub_download
from tqdm import tqdm  # type: ignore[import-untyped]

from steadybench.core.errors import PointFailure
from steadybench.measure.session import Progress, Session, Stage

HUB_KEYS = ("token", "cache_dir", "local_files_only", "force_download", "subfolder")
_MODEL_SUFFIXES = (".safetensors", ".bin", ".gguf", ".py", ".model", ".txt")
_HASHED_WHOLE = 2**20


class Repository:
    """A folder or a hub name. `noun` is what messages call it."""

    def __init__(
        self, session: Session, name: str, revision: str | None, kwargs: dict[str, Any], noun: str = "model"
    ) -> None:
        self._session = session
        self._noun = noun
        self._files: dict[str, Path | None] = {}
        self.name = name
        self.hub_kwargs = {key: kwargs[key] for key in HUB_KEYS if key in kwargs}
        self.is_local = os.path.isdir(name)
        self.revision = revision

    def file(self, filename: str) -> Path | None:
        """One file, downloaded if need be; None if there is no such file. The hub is asked once for each."""
        if filename not in self._files:
            self._files[filename] = self._find(filename)
        return self._files[filename]

    def _find(self, filename: str) -> Path | None:
        if self.is_local:
            path = Path(self.name, self.hub_kwargs.get("subfolder") or "", filename)
            return path if path.is_file() else None
        try:
            bar = _progress_bar(self._session, filename)
            return Path(hf_hub_download(self.name, filename, revision=self.revision, tqdm_class=bar, **self.hub_kwargs))
        except Exception as error:
            absent = isinstance(error, errors.EntryNotFoundError)
            # Offline, a file that is not in the cache cannot be told from one that does not exist.
            if absent and (filename != "config.json" or not isinstance(error, errors.LocalEntryNotFoundError)):
                return None
            raise PointFailure(self._explain(error)) from error

    def _explain(self, error: Exception) -> str:
        name, subject = self.name, f"The {self._noun} {self.name}"
        login = "log in with `hf auth login`, or set HF_TOKEN"
        if isinstance(error, errors.HFValidationError) or os.path.exists(name):
            return f"{subject} was not found: it is not a folder, and not a hub name. Check the path."
        if isinstance(error, errors.GatedRepoError):
            return f"{subject} is gated. Ask for access at https://huggingface.co/{name}, then {login}."
        if isinstance(error, errors.RevisionNotFoundError):
            key = "model.revision" if self._noun == "model" else "backend.processor_kwargs.revision"
            return f"{subject} has no revision {self.revision}. Check {key}."
        cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else error
        status = getattr(getattr(cause, "response", None), "status_code", None)
        if isinstance(error, errors.RepositoryNotFoundError) or status in (401, 403, 404):
            return (
                f"{subject} was not found: there is no such folder, and the hub does not give it to you. "
                f"Check the name; for a private or gated model, {login}."
            )
        if isinstance(error, errors.LocalEntryNotFoundError):
            return (
                f"{subject} was not found: there is no such folder, it is not in the cache, and the hub is "
                "out of reach or offline mode is on. Check the name and the connection."
            )
        return f"Downloading {name} failed: {error}. Check the connection and the free disk space, and run it again."


class Checkpoint(Repository):
    """`folder` holds config.json from the start, and the weights after `fetch_weights`."""

    def __init__(self, session: Session, name: str, revision: str | None, kwargs: dict[str, Any]) -> None:
        super().__init__(session, name, revision, kwargs)
        if self.is_local and revision:
            session.note("model.revision", "the model is a local folder")
        config = self.file("config.json")
        if config is None:
            where = f" in the subfolder {kwargs['subfolder']}" if kwargs.get("subfolder") else ""
            raise PointFailure(
                f"The model {name} has no config.json{where}, so it is not a transformers checkpoint. "
                "Name a model saved with save_pretrained."
            )
        self.folder = config.parent
        if not self.is_local:
            # Every other file comes from the same commit, whatever is pushed meanwhile.
            self.revision = config.parts[len(config.parts) - config.parts[::-1].index("snapshots")]

    def fetch_weights(self, variant: str | None, use_safetensors: bool | None) -> None:
        tag = f".{variant}" if variant else ""
        formats = {True: [("model", "safetensors")], False: [("pytorch_model", "bin")]}
        for stem, suffix in formats[True] + formats[False] if use_safetensors is None else formats[use_safetensors]:
            if self.file(f"{stem}{tag}.{suffix}"):
                return
            index = self.file(f"{stem}.{suffix}.index{tag}.json")
            if index and all(map(self.file, sorted(set(json.loads(index.read_text())["weight_map"].values())))):
                return
        raise PointFailure(
            f"The weights of {self.name} were not found: model{tag}.safetensors, pytorch_model{tag}.bin or a shard "
            "is missing. Check the checkpoint, and the connection if it is not downloaded yet."
        )

    def fingerprint(self) -> str:
        """Changes when the model's files do: the commit, or a digest of a folder's files."""
        return folder_digest(self.folder) if self.is_local else str(self.revision)


def folder_digest(folder: Path) -> str:
    digest = hashlib.sha256()
    for path in sorted(folder.iterdir()):
        if path.is_file() and path.suffix in (*_MODEL_SUFFIXES, ".json"):
            stat = path.stat()
            # Reading gigabytes of weights would take longer than many a point.
            content = path.read_bytes() if stat.st_size <= _HASHED_WHOLE else str(stat.st_mtime_ns).encode()
            digest.update(os.fsencode(f"{path.name}\0{stat.st_size}\0") + content)
    return digest.hexdigest()[:40]


def _progress_bar(session: Session, filename: str) -> Any:
    lock = threading.Lock()

    class Bar(tqdm):
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            kwargs.pop("name", None)
            self._shown_at = 0.0
            super().__init__(*args, **{**kwargs, "disable": False, "file": io.StringIO()})

        def update(self, n: float = 1) -> None:
            with lock:
                self.n += n
                if (self.total or 0) > 2**20 and time.monotonic() - self._shown_at > 0.1:
                    self._shown_at = time.monotonic()
                    detail = f"{filename}, {self.n / 2**20:.0f} of {self.total / 2**20:.0f} MiB"
                    session.report(Progress("downloading", self.n, self.total, detail, stage=Stage.DOWNLOADING))

    return Bar

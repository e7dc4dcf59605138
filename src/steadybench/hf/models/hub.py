"""Finding a checkpoint's files, in a folder or on the hub, so that no download falls inside the load time.

A cached model costs one short question to the hub. If that gets no answer, the cache is used at once. A file counts as
absent only when the hub has said so, now or earlier.
"""

import hashlib
import io
import json
import os
import posixpath
import queue
import threading
import time
from collections.abc import Sequence
from contextlib import AbstractContextManager, suppress
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import huggingface_hub
from huggingface_hub import constants, errors
from tqdm import tqdm  # type: ignore[import-untyped]

from steadybench.core import cache, swap
from steadybench.core.errors import PointFailure
from steadybench.measure.session import Progress, Session, Stage

HUB_KEYS = ("token", "cache_dir", "local_files_only", "force_download", "subfolder")
_MODEL_SUFFIXES = (".safetensors", ".bin", ".gguf", ".py", ".model", ".txt", ".jinja")
_HASHED_WHOLE = 2**20
_PATIENCE = 2.0  # seconds
_OFFLINE = "offline mode is on"
_silent_until: dict[str, float] = {}  # by endpoint, so that a point with several repositories waits only once


class Answer(NamedTuple):
    commit: str | None = None
    trouble: str | None = None  # why the hub cannot be asked


def ask(name: str, revision: str | None = None, token: Any = None) -> Answer:
    """The commit of a revision, with no retry. It asks from a thread, since no timeout covers a name look-up."""
    if constants.is_offline_mode():
        return Answer(trouble=_OFFLINE)
    silence = Answer(trouble=f"the hub did not answer in {_PATIENCE:g} s")
    if time.monotonic() < _silent_until.get(constants.ENDPOINT, 0):
        return silence
    answers: queue.SimpleQueue[Answer] = queue.SimpleQueue()

    def request() -> None:
        try:
            url = huggingface_hub.hf_hub_url(name, "config.json", revision=revision)
            answers.put(Answer(huggingface_hub.get_hf_file_metadata(url, token, _PATIENCE + 0.1).commit_hash))
        except errors.HfHubHTTPError as error:
            status, commit = error.response.status_code, error.response.headers.get("X-Repo-Commit")
            busy = status in (408, 429) or status >= 500
            answers.put(Answer(trouble=f"the hub answered {status}") if busy else Answer(commit))
        except Exception:
            answers.put(Answer(trouble="the hub is out of reach"))

    threading.Thread(target=request, daemon=True).start()
    try:
        return answers.get(timeout=_PATIENCE)
    except queue.Empty:
        _silent_until[constants.ENDPOINT] = time.monotonic() + 30
        return silence


def _status(error: Exception) -> int | None:
    cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else error
    return cause.response.status_code if isinstance(cause, errors.HfHubHTTPError) else None


def offline_if(trouble: str | None) -> AbstractContextManager[None]:
    """Held around a library's own look-ups, which would retry for minutes."""
    return swap.items(vars(constants), {"HF_HUB_OFFLINE": True} if trouble else {})


def read_json(path: Path | None, way_out: str = "fetch the model again") -> dict[str, Any]:
    """Empty if there is no such file."""
    try:
        return dict(json.loads(path.read_bytes())) if path and path.is_file() else {}
    except (ValueError, TypeError) as error:
        raise PointFailure(f"{path} is not valid JSON ({error}). Mend it, or {way_out}.") from error


class Repository:
    """A folder or a hub name. `noun` is what messages call it."""

    def __init__(
        self, session: Session, name: str, revision: str | None, kwargs: dict[str, Any], noun: str = "model"
    ) -> None:
        self.session = session
        self._noun = noun
        self._files: dict[str, Path | None] = {}
        self.name = name
        self.hub_kwargs = {key: kwargs[key] for key in HUB_KEYS if key in kwargs}
        self.is_local = os.path.isdir(name)
        self.revision = revision  # a commit, once that is known: all files come from one, whatever is pushed meanwhile
        self.trouble: str | None = None  # why the hub cannot be asked
        self.subfolder = str(kwargs.get("subfolder") or "")
        self.label = posixpath.join(name, self.subfolder) if self.subfolder else name
        self._cache = Path(kwargs.get("cache_dir") or constants.HF_HUB_CACHE).expanduser()
        self._store = self._cache / f"models--{name.replace('/', '--')}"
        self._root = Path(name) if self.is_local else None  # the folder, or the commit's snapshot in the cache
        if not self.is_local and not kwargs.get("force_download"):
            self._adopt_cached()

    def _adopt_cached(self) -> None:
        if constants.is_offline_mode() or self.hub_kwargs.get("local_files_only"):
            self.trouble = _OFFLINE
        ref = self._store / "refs" / (self.revision or "main")
        commit = ref.read_text().strip() if os.path.isfile(ref) else self.revision
        if not (commit and os.path.isdir(self._store / "snapshots" / commit)):
            return
        if not self.trouble:
            newest, self.trouble = ask(self.name, self.revision, self.hub_kwargs.get("token"))
            if self.trouble:
                message = f"The cached copy of {self.name} (commit {commit[:7]}) was used, because {self.trouble}."
                self.session.warn("hub_unreachable", message)
            elif newest != commit:
                return
        self._pin(commit)

    def _pin(self, commit: str) -> None:
        self.revision, self._root = commit, self._store / "snapshots" / commit

    def at_hand(self, filename: str) -> Path | None:
        """The file, if it needs no download."""
        path = self._root and self._root / self.subfolder / filename
        return path if path and path.is_file() else None

    def _absence(self, filename: str) -> Path:
        """Where the hub's cache notes that a commit has no such file."""
        return self._store / ".no_exist" / str(self.revision) / self.subfolder / filename

    def _is_absent(self, filename: str) -> bool:
        """Whether a file that is not at hand is known not to exist."""
        if self.is_local or self._absence(filename).is_file():
            return True
        with suppress(errors.CachedRepoTreeNotFoundError, errors.HFValidationError):  # `hf download` keeps a listing
            listed = huggingface_hub.get_cached_repo_tree(self.name, revision=self.revision, cache_dir=self._cache)
            return bool(self._root) and posixpath.join(self.subfolder, filename) not in {item.path for item in listed}
        return False

    def file(self, filename: str) -> Path | None:
        """One file, downloaded if need be; None if there is no such file. The hub is asked once for each."""
        if filename not in self._files:
            path = None if self.hub_kwargs.get("force_download") and not self.is_local else self.at_hand(filename)
            self._files[filename] = path or (None if self._is_absent(filename) else self._download(filename))
        return self._files[filename]

    def first(self, filenames: Sequence[str], essential: bool = True) -> Path | None:
        """The first of several files that serve the same end. While the hub is in trouble, a cached one comes first.

        If none is cached, the point waits for essential ones, and fails without an answer. It goes on with a warning
        if they are not essential, or if the user chose to be offline.
        """
        if self.trouble:
            if path := next(filter(None, map(self.at_hand, filenames)), None):
                return path
            if (self.trouble == _OFFLINE or not essential) and not all(map(self._is_absent, filenames)):
                self.session.warn(
                    "not_cached",
                    f"{filenames[0]} of {self.name} is not in the cache and {self.trouble}, so the point ran without "
                    "it. If there is such a file, the work may differ: run it again with the hub in reach.",
                )
                return None
        return next(filter(None, map(self.file, filenames)), None)

    def matching(self, pattern: str) -> list[str]:
        """The names of its files that match a glob. While the hub does not list them, those in the cache."""
        if self.is_local or self._listing is None:
            folder = self._root and self._root / self.subfolder
            return sorted(str(path.relative_to(folder)) for path in folder.glob(pattern)) if folder else []
        inside = [path for path in map(PurePosixPath, self._listing) if path.is_relative_to(self.subfolder)]
        names = [path.relative_to(self.subfolder) for path in inside]
        return sorted(str(name) for name in names if ("/" / name).match(f"/{pattern}"))

    @cached_property
    def _listing(self) -> list[str] | None:
        """The hub is asked once for each commit."""

        def build(folder: Path) -> None:
            if self.trouble:
                raise PointFailure(self.trouble)
            token, names = self.hub_kwargs.get("token"), None
            try:
                info = huggingface_hub.model_info(self.name, revision=self.revision, token=token, timeout=10)
                names = [file.rfilename for file in info.siblings] if info.siblings else None
            except errors.HfHubHTTPError as error:
                if _status(error) not in (403, 404):  # a mirror may serve files alone
                    raise
            (folder / "files.json").write_text(json.dumps({"names": names}))

        try:
            folder = cache.entry("listings", [constants.ENDPOINT, self.name, self.revision], build)
        except Exception:
            return None
        return read_json(folder / "files.json")["names"]  # type: ignore[no-any-return]

    def fingerprint(self) -> str:
        return folder_digest(Path(self.label)) if self.is_local else str(self.revision)

    def size(self, filename: str) -> int:
        """In bytes, with no download."""
        if path := self.at_hand(filename):
            return path.stat().st_size
        if self.is_local or self.trouble:
            raise PointFailure(f"{filename} of {self.name} is not there.")
        url = huggingface_hub.hf_hub_url(self.name, filename, subfolder=self.subfolder, revision=self.revision)
        try:
            return huggingface_hub.get_hf_file_metadata(url, self.hub_kwargs.get("token")).size or 0
        except errors.HfHubHTTPError as error:
            raise PointFailure(self._explain(error, filename)) from error

    def _download(self, filename: str) -> Path | None:
        bar = _progress_bar(self.session, filename)
        try:
            found = huggingface_hub.hf_hub_download(
                self.name, filename, revision=self.revision, tqdm_class=bar, **self.hub_kwargs
            )
        except Exception as error:
            # A mirror's 404 may lack the headers by which the client tells an absent file, and notes it.
            if not (isinstance(error, errors.RemoteEntryNotFoundError) or (self._root and _status(error) == 404)):
                raise PointFailure(self._explain(error, filename)) from error
            if self._root:
                with suppress(OSError):
                    self._absence(filename).parent.mkdir(parents=True, exist_ok=True)
                    self._absence(filename).touch()
            return None
        parts = Path(found).parts
        self._pin(parts[parts.index(self._store.name) + 2])
        return Path(found)

    def _explain(self, error: Exception, filename: str) -> str:
        name, subject = self.name, f"The {self._noun} {self.name}"
        login = "log in with `hf auth login`, or set HF_TOKEN"
        if isinstance(error, errors.HFValidationError) or os.path.exists(name):
            return f"{subject} was not found: it is not a folder, and not a hub name. Check the path."
        if isinstance(error, errors.GatedRepoError):
            return f"{subject} is gated. Ask for access at https://huggingface.co/{name}, then {login}."
        if isinstance(error, errors.RevisionNotFoundError):
            key = {"model": "model.revision", "processor": "backend.processor_kwargs.revision"}.get(self._noun)
            return f"{subject} has no revision {self.revision}.{f' Check {key}.' if key else ''}"
        status = _status(error)
        if isinstance(error, errors.RepositoryNotFoundError) or status in (401, 403, 404):
            return (
                f"{subject} was not found: there is no such folder, and the hub does not give it to you. "
                f"Check the name; for a private or gated model, {login}."
            )
        if isinstance(error, errors.LocalEntryNotFoundError) and (status or self._root):
            why = f"the hub answered {status}" if status else self.trouble or "the hub is out of reach"
            advice = f" (429 means too many requests; to be allowed more, {login})" if status == 429 else ""
            return f"{filename} of {name} is not in the cache, and {why}. Run it again when the hub answers{advice}."
        if isinstance(error, errors.LocalEntryNotFoundError):
            return (
                f"{subject} was not found: there is no such folder, it is not in the cache, and the hub is "
                "out of reach or offline mode is on. Check the name and the connection."
            )
        return f"Downloading {name} failed: {error}. Check the connection and the free disk space, and run it again."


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

"""The rows of `scenario.inputs`, before any model has seen them. No message here quotes their text."""

import io
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from steadybench.config.dataset import DataKeys, DatasetConfig
from steadybench.config.scenario import TimedConfig
from steadybench.core.errors import Unsupported, missing_package, suggest
from steadybench.hf.data import cells, chat, files, splits
from steadybench.hf.data.table import CHATS, MEDIA, PAIRS, PROMPTS, Part, Table, plain, sampled
from steadybench.measure.session import Progress, Session

Kind = Literal["text", "image", "audio"]

_MOST_TEXTS, _MOST_OTHERS = 1000, 100
_SUFFIXES = {"image": splits.IMAGE_SUFFIXES, "audio": (".wav", ".flac", ".ogg", ".opus", ".mp3", ".aif", ".aiff")}
_PAIRS = (*PAIRS, ("question", "context"), *(("query", name) for name in ("passage", "document", "text")))
_KEY = "scenario.input_columns"


class _InputFile(DatasetConfig):
    prefix = "scenario.input_"


def _media(path: Path, kind: Kind, most: int) -> Part:
    """Every file of the kind below a folder, or one such file."""
    everything = splits.contents(path) if path.is_dir() else [path]
    kept, total = sampled((found for found in everything if found.suffix.lower() in _SUFFIXES[kind]), most)
    if not total:
        raise Unsupported(f"{path} holds no {kind} files ({', '.join(_SUFFIXES[kind])}), which this model takes.")
    part = Part.of(path, [{kind: str(found.absolute())} for found in kept])
    part.left_out = total - len(kept)
    if others := [found for found in everything if found.suffix.lower() not in _SUFFIXES[kind]]:
        part.skipped.append(f"files that are not {kind} files ({len(others)}, such as {others[0].name})")
    return part


def _parquet(path: Path, most: int) -> Part:
    try:
        import pyarrow.parquet
    except ImportError:
        raise missing_package(f"scenario.inputs={path}", "pyarrow", "evaluation") from None
    try:
        file = pyarrow.parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False)
        chosen, total = sampled(range(file.metadata.num_rows), most)
        rows, start, wanted = [], 0, set(chosen)
        for batch in file.iter_batches(256, use_threads=False):
            rows += [batch.slice(at, 1).to_pylist()[0] for at in range(len(batch)) if start + at in wanted]
            start += len(batch)
    except (OSError, pyarrow.ArrowException) as error:
        raise Unsupported(f"{path} cannot be read as Parquet: {str(error).rstrip('.')}. Check the file.") from None
    part = Part.of(path, rows, [index + 1 for index in chosen])
    part.unit, part.left_out = "row", total - len(rows)
    return part


def _text(value: Any) -> str:
    if isinstance(cells.filled(value), list | dict | bytes):
        raise ValueError(f"holds something other than text. Correct the row, or choose a column with {_KEY}.")
    return cells.encodable(str(value))


class Rows:
    """A fixed sample of the file: its rows depend on no seed, batch size or order.

    `pairs` says whether the model may take two texts at once.
    """

    def __init__(
        self, session: Session, config: TimedConfig, kind: Kind, generates: bool = False, pairs: bool = False
    ) -> None:
        self.session, self.kind, self._asked = session, kind, config.input_columns or []
        session.report(Progress("reading the inputs"))
        keys = DataKeys(**dict(zip(("primary", "secondary"), self._asked, strict=False)))
        dataset = _InputFile(
            path=config.inputs, data_keys=keys, encoding=config.input_encoding, delimiter=config.input_delimiter
        )
        most = config.input_rows or (_MOST_TEXTS if kind == "text" and not generates else _MOST_OTHERS)
        self._path = Path(config.inputs or "")
        part = self._part(dataset, most, config)
        if part.skipped:
            session.warn("rows_skipped", f"Not read as rows of {part.name}: {'; '.join(part.skipped)}.")
        if not part.size:
            raise Unsupported(f"{part.name} has no rows, besides any header. Check the file.")
        self.table = Table(dataset, "", [part], [(part, row) for row in range(part.size)])
        self.available = part.size + part.left_out
        self.columns = self._columns(pairs)
        first = cells.unpacked(part.columns[self.columns[0]][0])
        self.is_chat = chat.is_chat(first) or (plain(self.columns[0]) in CHATS and isinstance(first, list))
        if len(self.columns) > 1 and (self.is_chat or not pairs):
            raise Unsupported(f"{_KEY} names two columns, and this model takes one input for each row. Name one.")

    def __len__(self) -> int:
        return len(self.table)

    def _part(self, dataset: DatasetConfig, most: int, config: TimedConfig) -> Part:
        path, suffix = self._path, self._path.suffix.lower()
        self._is_listed = not (path.is_dir() or any(suffix in suffixes for suffixes in _SUFFIXES.values()))
        unused = ["input_encoding", "input_delimiter"]
        if not self._is_listed:
            if self.kind == "text":
                raise Unsupported(f"This model reads text, and scenario.inputs={path} is no file of texts. Name one.")
            part, self._asked = _media(path, self.kind, most), []
            unused.append("input_columns")
        elif suffix == ".parquet":
            part = _parquet(path, most)
        else:
            part, unused = files.read(path, dataset, "", most), ["input_delimiter"] * ("json" in suffix)
        for key in config.changed(*unused) if unused else ():
            self.session.note(f"scenario.{key}", f"{path} has no use for it")
        return part

    def _columns(self, pairs: bool) -> list[str]:
        table = self.table
        if self._asked:
            if lacking := [name for name in self._asked if not table.find(name)]:
                raise self._refusal(f"{_KEY} names the column {lacking[0]}, which {table.name} does not have.")
            return list(filter(None, map(table.find, self._asked)))
        for names in _PAIRS if pairs else ():
            if all(map(table.find, names)):
                return list(filter(None, map(table.find, names)))
        usual = PROMPTS if self.kind == "text" else MEDIA[self.kind]
        found = list(filter(None, map(table.find, usual)))
        if self.kind == "text":
            found = list(filter(None, map(table.find, CHATS))) or found
        if len(found) > 1 and self.kind == "text":
            raise Unsupported(f"{table.name} has the columns {' and '.join(found)}. Choose with {_KEY}.")
        if found or (len(table.columns) == 1 and self._has_names):
            return found[:1] or table.columns
        examples = "text, prompt or messages" if self.kind == "text" else f"{self.kind} or file_name"
        raise self._refusal(f"{table.name} has no column with a usual name, such as {examples}. Set {_KEY}.")

    @property
    def _has_names(self) -> bool:
        """What stands first in a CSV file may be a row, and not a header."""
        return self._path.suffix.lower() in (".json", ".jsonl", ".ndjson", ".parquet")

    def _refusal(self, problem: str) -> Unsupported:
        if self.kind != "text" and not self._asked:
            problem += f" This model takes {self.kind} files: give their folder, or a table of their paths."
        elif not self._has_names:
            problem += " If the file has no header, add one; a .txt file with a text on each line needs none."
        elif all(map(str.isidentifier, self.table.columns)):
            problem += f" {suggest(''.join(self._asked[:1]), self.table.columns, 'columns')}"
        return Unsupported(problem)

    def place(self, index: int) -> str:
        return self.table.place(index) if self._is_listed else self.table.cell(index, self.kind, str)

    def texts(self, index: int) -> list[str]:
        """One text, or a pair."""
        return [self.table.cell(index, column, _text) for column in self.columns]

    def messages(self, index: int) -> chat.Messages:
        return self.table.cell(index, self.columns[0], chat.messages)

    def tools(self, index: int) -> Any:
        """Those that a chat offers, which a template writes into the prompt."""
        found = self.table.cell(index, "tools", cells.unpacked)
        return found if isinstance(found, list) and found else None

    def _bytes(self, index: int) -> bytes:
        value = self.table.cell(index, self.columns[0], cells.filled)
        if isinstance(value, dict):  # as `datasets` stores a file
            value = value.get("bytes") or value.get("path")
        try:
            return value if isinstance(value, bytes) else (self._path.parent / str(value)).read_bytes()
        except (OSError, ValueError) as error:
            cause = error.strerror if isinstance(error, OSError) else "it is no path"
            raise Unsupported(f"{self.place(index)}: the file cannot be read: {cause}. Check the path.") from None

    def image(self, index: int) -> Any:
        """Upright and in colour."""
        with suppress(ValueError):
            return cells.image(self._bytes(index), self._path, decoded=True)
        raise Unsupported(f"{self.place(index)} cannot be read as an image. Replace it, or remove it.")

    def clip(self, index: int, rate: int, seconds: float) -> tuple[Any, bool]:
        """At most `seconds` of it in one channel at `rate` hertz, and whether its end was cut off."""
        try:
            import soundfile
            import soxr
        except ImportError:
            raise missing_package("Audio in scenario.inputs", "soundfile soxr", "audio") from None
        try:
            with soundfile.SoundFile(io.BytesIO(self._bytes(index))) as file:
                own_rate, is_long = file.samplerate, file.frames > round(seconds * file.samplerate)
                samples = file.read(round(seconds * own_rate), "float32", always_2d=True).mean(axis=1)
        except soundfile.LibsndfileError as error:
            raise Unsupported(
                f"{self.place(index)} cannot be read as audio: {error.error_string} Save it as WAV or FLAC."
            ) from None
        if len(samples) < own_rate / 10:
            raise Unsupported(f"{self.place(index)} holds less than 0.1 s of audio. Replace it, or remove it.")
        return soxr.resample(samples, own_rate, rate)[: round(seconds * rate)], is_long

    def contents(self) -> Iterator[object]:
        """What identifies each row, however its file was saved."""
        read = self._bytes if self.kind != "text" else self.messages if self.is_chat else self.texts
        return map(read, range(len(self)))


def listed_files(session: Session, kind: Kind) -> list[str]:
    """A digest of the images or clips that a table names, since they can change while it stays the same."""
    config = session.experiment.scenario
    if kind == "text" or not (isinstance(config, TimedConfig) and config.inputs and Path(config.inputs).is_file()):
        return []
    return [splits.digest(Rows(replace(session, warnings=[]), config, kind).contents())]

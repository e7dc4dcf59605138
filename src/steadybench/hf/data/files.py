"""One text file as rows. It is read as a stream, so a sample of it takes no more memory than the sample."""

import csv
import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from pathlib import Path
from typing import Any, TextIO

from steadybench.config.dataset import TABLE_SUFFIXES, DatasetConfig
from steadybench.core.errors import Unsupported
from steadybench.hf.data.chat import is_chat
from steadybench.hf.data.table import CHATS, PROMPTS, Part, known_columns, plain, sampled, shown

Numbered = Iterator[tuple[int, Any]]  # rows, each after its place in the file

_DELIMITERS = ",\t;|"
_HEADER_WITHIN = 30  # lines
_BETWEEN = re.compile(r"[\s\ufeff]*")  # files that were joined keep their byte-order marks
_BETWEEN_ITEMS = re.compile(r"\s*,?\s*")
_CHUNK = 2**16
_ANY_LENGTH = 2**31 - 2
# In characters, of a file that is sampled.
_LONGEST_ROW = 1_000_000
_LONGEST_DOCUMENT = 8_000_000  # of JSON; a longer list is read item by item


@dataclass
class _File:
    path: Path
    dataset: DatasetConfig
    is_workload: bool  # its rows have limits, and no message may quote them
    skipped: list[str] = field(default_factory=list)  # what it holds besides rows, in words
    unit: str = "line"  # of the rows' places

    @property
    def longest(self) -> int:
        return _LONGEST_ROW if self.is_workload else _ANY_LENGTH

    def quoted(self, value: Any, instead: str = "this") -> str:
        return instead if self.is_workload else shown(value)

    @contextmanager
    def open(self) -> Iterator[TextIO]:
        try:
            with self.path.open("rb") as raw:
                encoding = self.dataset.encoding or json.detect_encoding(raw.read(4))
            with self.path.open(encoding=encoding) as text:
                yield text
        except OSError as error:
            raise Unsupported(f"{self.path} cannot be read: {error.strerror}. Check the file.") from None
        except UnicodeError:
            with self.path.open(encoding=encoding.removesuffix("-sig"), errors="replace") as text:
                line = next((number for number, found in enumerate(text, 1) if "\ufffd" in found), 1)
            raise Unsupported(
                f"{self.path}, line {line}: this is not {encoding.removesuffix('-sig')} text. Save the file as UTF-8, "
                f"or set {self.dataset.prefix}encoding (cp1252 for Windows in western Europe and the Americas)."
            ) from None

    def lines(self, start: int = 0) -> Iterator[str]:
        with self.open() as text:
            longest = self.longest
            for index, line in enumerate(iter(lambda: text.readline(longest + 1), "")):
                if len(line) > longest and not line.endswith("\n"):
                    raise Unsupported(
                        f"{self.path}, line {index + 1} is longer than the limit of {longest:,} characters. Split it."
                    )
                if index >= start:
                    yield line


def _reader(lines: Iterable[str], delimiter: str, longest: int = _ANY_LENGTH, **dialect: Any) -> Any:
    csv.field_size_limit(longest)
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, **dialect)


def _header(lines: list[str], dataset: DatasetConfig) -> tuple[int, str]:
    """Its index and delimiter. It is the first line that is about as wide as the rows, best with a known name in it."""
    known = set(map(plain, known_columns(dataset)))
    candidates = []
    for delimiter in dataset.delimiter or _DELIMITERS:
        rows = [next(_reader([line], delimiter)) for line in lines[:_HEADER_WITHIN]]
        filled = [sum(bool(cell.strip()) for cell in row) for row in rows]
        usual, agreeing = Counter(filter(None, reversed(filled))).most_common(1)[0] if any(filled) else (0, 0)
        has_header = False  # then only a row of nothing but known names can be a better one
        for index, row in enumerate(rows):
            # One known word may be a title or a row's text, unless the line is the first of full width.
            named = len(known & set(map(plain, row)))
            is_first_full = filled[index] >= usual and all(count < usual for count in filled[:index])
            if filled[index] and (named >= (filled[index] if has_header else min(2, usual)) > 0 or is_first_full):
                candidates.append(((named, usual > 1, agreeing, -index), index, delimiter))
            has_header |= is_first_full and named > 0 and usual > 1
    _, index, delimiter = max(candidates, key=lambda candidate: candidate[0], default=((), 0, ","))
    return index, delimiter


def _is_bare(file: _File, start: int) -> bool:
    """Many TSV files, such as GLUE's, use no quoting: each line is a row, and its quotation marks are text."""
    if len({line.count("\t") for line in file.lines(start) if line.strip()}) != 1:
        return False
    reader = _reader(file.lines(start), "\t", file.longest, strict=True)
    try:
        return any(reader.line_num > number for number, _ in enumerate(reader, 1))
    except csv.Error:
        return True


def _cells(file: _File, start: int, delimiter: str) -> Iterator[tuple[int, list[str], list[str]]]:
    """Each row's first line number, its lines and its cells."""
    taken: list[str] = []

    def lines() -> Iterator[str]:
        for line in file.lines(start):
            taken.append(line)
            yield line

    if delimiter == "\t" and _is_bare(file, start):
        reader = (line.split("\t") for line in lines())
    else:
        reader = _reader(lines(), delimiter, file.longest, strict=True)
    number = start + 1
    try:
        for cells in reader:
            yield number, taken, [cell.strip() for cell in cells]
            number, taken = number + len(taken), []
    except csv.Error:
        raise Unsupported(
            f"{file.path}, line {number}: a quotation mark opens a cell and does not close it at the cell's end. "
            'Put the whole cell in quotation marks, and double those inside it: "a ""fine"" film".'
        ) from None


def _delimited(file: _File, dataset: DatasetConfig) -> Numbered:
    """Every cell stays text, so that `NA` and `null` are words like any other."""
    name, head = file.path, list(islice(file.lines(), _HEADER_WITHIN))
    start, delimiter = _header(head, dataset)
    body = _cells(file, start, delimiter)
    _, _, names = next(body)
    for repeated, count in Counter(filter(None, names)).items():
        if count > 1:
            named = "alike" if file.is_workload else repeated
            raise Unsupported(f"{name}, line {start + 1}: {count} columns are named {named}. Rename all but one.")
    width = max((index + 1 for index, cell in enumerate(names) if cell), default=0)
    blank, merged = 0, None
    for first, lines, cells in body:
        if any(cells[width:]):
            raise Unsupported(
                f"{name}, line {first} has {len(cells)} cells, and the header in line {start + 1} has {width}. Put "
                f"text that holds {delimiter!r} in quotation marks; or, if that is not the separator, "
                f"set {dataset.prefix}delimiter."
            )
        if any(cells):
            yield first, {key: cell for key, cell in zip(names, chain(cells, [None] * width), strict=False) if key}
        else:
            blank += 1
        if len(lines) > 1 and width > 1 and all(line.count(delimiter) >= width - 1 for line in lines):
            merged = merged or f"lines {first} to {first + len(lines) - 1}"
    if titles := [line.strip() for line in head[:start] if line.strip(f"{delimiter} \n")]:
        file.skipped.append(f"what stands above the header in line {start + 1} ({file.quoted(titles[0], 'a title')})")
    if blank:
        file.skipped.append(f"blank rows ({blank})")
    if merged:
        file.skipped.append(f"the line ends in {merged}, which are one row unless a quotation mark was left open")


def _json_values(file: _File, in_list: bool) -> Numbered:
    """Each value with its line: one in JSON and many in JSON Lines; or the items of the list that the file is."""
    decoder, between = json.JSONDecoder(), _BETWEEN_ITEMS if in_list else _BETWEEN
    longest = _LONGEST_DOCUMENT if file.is_workload else _ANY_LENGTH
    with file.open() as stream:
        text, line = stream.read(_CHUNK), 1
        end, counted = text.index("[") + 1 if in_list else 0, 0
        while gap := between.match(text, end):
            start = gap.end()
            if in_list and text.startswith("]", start):
                if not (text[start + 1 :] + stream.read(_CHUNK)).strip():
                    return
                raise Unsupported(f"{file.path} holds more after its list. If it is JSON Lines, name it .jsonl.")
            try:
                value, end = decoder.raw_decode(text, start)
            except RecursionError:
                raise Unsupported(f"{file.path} is nested too deeply to be rows. Check the file.") from None
            except json.JSONDecodeError as error:
                # A fault before the last line that has been read is no matter of reading more.
                more = "" if "\n" in text[error.pos :] else stream.read(max(_CHUNK, len(text) - end))
                place = f"{file.path}, line {line + text.count(chr(10), counted, error.pos)}"
                if not more and (in_list or start < len(text)):
                    raise Unsupported(f"{place}: this is not valid JSON ({error.msg}). Mend it.") from None
                if not more:
                    return
                if len(text) - start > longest:
                    raise Unsupported(
                        f"{place}: one JSON value is longer than the limit of {longest:,} characters. Save the rows "
                        "as one list, or as JSON Lines."
                    ) from None
                line, text, end, counted = line + text.count("\n", counted, end), text[end:] + more, 0, 0
            else:
                line, counted = line + text.count("\n", counted, start), start
                yield line, value


def _squad(name: str, articles: list[Any]) -> list[dict[str, Any]]:
    try:
        return [
            {**question, "context": paragraph["context"]}
            for article in articles
            for paragraph in article["paragraphs"]
            for question in paragraph["qas"]
        ]
    except (KeyError, TypeError):
        raise Unsupported(f"{name} starts in SQuAD's layout, but a paragraph lacks context or qas. Mend it.") from None


def _records(name: str, value: Any) -> list[Any]:
    """The rows of a JSON document: a list, the one list of objects in a map, or a map of columns."""
    if isinstance(value, dict) and value and not value.keys() & {"answers", "tokens", "words", *CHATS}:
        lists = [item for item in value.values() if isinstance(item, list) and item and isinstance(item[0], dict)]
        if len(lists) == 1:
            return _squad(name, lists[0]) if "paragraphs" in lists[0][0] else lists[0]
        if all(isinstance(item, dict) for item in value.values()):  # as pandas writes them
            return [{key: item.get(row) for key, item in value.items()} for row in next(iter(value.values()))]
        are_columns = not lists and all(isinstance(item, list) for item in value.values())
        if are_columns and len(set(map(len, value.values()))) == 1:
            return [dict(zip(value, row, strict=True)) for row in zip(*value.values(), strict=True)]
    return value if isinstance(value, list) else [value]


def _json(file: _File) -> Numbered:
    with file.open() as stream:
        starts_a_list = file.path.suffix.lower() == ".json" and stream.read(_CHUNK).lstrip().startswith("[")
    in_list = starts_a_list and file.is_workload and file.path.stat().st_size > _LONGEST_DOCUMENT
    rows = _json_values(file, in_list)
    first = list(islice(rows, 2))
    if in_list:
        file.unit, rows = "row", enumerate((value for _, value in chain(first, rows)), 1)
    elif len(first) == 1 and not is_chat(first[0][1]):
        file.unit, rows = "row", enumerate(_records(str(file.path), first[0][1]), 1)
    else:
        rows = chain(first, rows)
    for number, row in rows:
        if file.is_workload and isinstance(row, str | list):
            row = {"text" if isinstance(row, str) else CHATS[0]: row}
        if not isinstance(row, dict):
            raise Unsupported(
                f"{file.path}, {file.unit} {number}: {file.quoted(row)} is not an object with named columns. Mend it."
            )
        yield number, row


def _conll(file: _File) -> Numbered:
    """A word on each line, with its tag last, and a blank line after each sentence."""
    sentences: dict[int, list[list[str]]] = {}  # by their first lines
    start = 0
    for number, line in enumerate(file.lines(), 1):
        fields = re.findall(r"[^ \t\n]+", line)
        if not fields or fields[0] == "-DOCSTART-" or (not start and re.match(r"# \S+ ?[=:] ", line)):
            start = 0
        elif len(fields) < 2:
            quoted = file.quoted(line.removesuffix("\n"))
            raise Unsupported(f"{file.path}, line {number}: {quoted} is not a word and its tag. Mend it.")
        else:
            sentences.setdefault(start := start or number, []).append(fields)
    for number, words in sentences.items():
        yield number, {"tokens": [word[0] for word in words], "ner_tags": [word[-1] for word in words]}


def _plain(file: _File) -> Numbered:
    """A corpus keeps its blank lines and its spaces. A workload has no use for them."""
    for number, line in enumerate(file.lines(), 1):
        if not file.is_workload:
            yield number, {"text": line.removesuffix("\n")}
        elif text := line.strip():
            yield number, {"text": text}


def _separator(file: _File) -> str | None:
    """That of a .txt file which is a table, as in a spreadsheet's "Text" format."""
    dataset, head = file.dataset, [line.removesuffix("\n") for line in islice(file.lines(), _HEADER_WITHIN)]
    if not file.is_workload:
        known = {dataset.data_keys.primary or "text", *(dataset.ref_keys or ["label"])}
        return "\t" if "\t" in head[0] and known & set(head[0].lower().split("\t")) else None
    known = set(map(plain, known_columns(dataset)))
    if plain(head[0]) in (*PROMPTS, plain(dataset.data_keys.primary or "text")):
        return "\t"
    if (names := re.fullmatch(r"\w+(?:([,;|])\w+)+", head[0])) and known & set(map(plain, head[0].split(names[1]))):
        return names[1]
    return "\t" if any(known & set(map(plain, line.split("\t"))) for line in head if "\t" in line) else None


def read(path: Path, dataset: DatasetConfig, task: str, most: int | None = None) -> Part:
    """With `most`, the file is a workload, and a fixed sample of that many rows is kept."""
    file, suffix = _File(path, dataset, most is not None), path.suffix.lower()
    is_tagged = task == "token-classification"
    if suffix not in TABLE_SUFFIXES and not is_tagged:  # CoNLL files have names such as eng.testa
        raise Unsupported(
            f"The format of {path} is not known from its name. Use one of: {', '.join(TABLE_SUFFIXES)}, .parquet."
        )
    with file.open() as stream:
        if not any(chunk.strip() for chunk in iter(lambda: stream.read(_CHUNK), "")):
            raise Unsupported(f"{path} is empty. Check the file.")
    is_plain = suffix == ".txt" and not is_tagged
    if suffix in (".json", ".jsonl", ".ndjson"):
        found = _json(file)
    elif suffix in (".csv", ".tsv") or dataset.delimiter:
        found = _delimited(file, dataset)
    elif is_plain and (separator := _separator(file)):
        found = _delimited(file, replace(dataset, delimiter=separator))
    else:
        found = _plain(file) if is_plain else _conll(file)
    rows, total = sampled(found, most)
    part = Part.of(path, [row for _, row in rows], [number for number, _ in rows])
    part.unit, part.skipped, part.left_out = file.unit, file.skipped, total - len(rows)
    return part

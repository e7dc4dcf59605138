"""One text file as rows."""

import csv
import io
import json
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from steadybench.config.dataset import TABLE_SUFFIXES, DatasetConfig
from steadybench.core.errors import Unsupported
from steadybench.hf.data.table import Part, known_columns, plain, shown

_DELIMITERS = ",\t;|"
_HEADER_WITHIN = 30  # lines
_BETWEEN = re.compile(r"[\s\ufeff]*")  # files that were joined keep their byte-order marks


def _text(path: Path, dataset: DatasetConfig) -> str:
    try:
        data = path.read_bytes()
        return io.TextIOWrapper(io.BytesIO(data), dataset.encoding or json.detect_encoding(data)).read()
    except OSError as error:
        raise Unsupported(f"{path} cannot be read: {error.strerror}. Check the file.") from None
    except UnicodeError as error:
        line = data.count(b"\n", 0, error.start if isinstance(error, UnicodeDecodeError) else 0) + 1
        raise Unsupported(
            f"{path}, line {line}: this is not {(dataset.encoding or 'utf-8').removesuffix('-sig')} text. Save the "
            f"file as UTF-8, or set {dataset.prefix}encoding (cp1252 for Windows in western Europe and the Americas)."
        ) from None


def _reader(lines: list[str], delimiter: str, **dialect: Any) -> Any:
    csv.field_size_limit(2**31 - 1)
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, **dialect)


def _header(lines: list[str], dataset: DatasetConfig) -> tuple[int, str]:
    """Its index and delimiter. It is the first line that is about as wide as the rows, best with a known name in it."""
    known = set(map(plain, known_columns(dataset)))
    candidates = []
    for delimiter in dataset.delimiter or _DELIMITERS:
        rows = [next(_reader([line], delimiter)) for line in lines[:_HEADER_WITHIN]]
        filled = [sum(bool(cell.strip()) for cell in row) for row in rows]
        usual, agreeing = Counter(filter(None, reversed(filled))).most_common(1)[0] if any(filled) else (0, 0)
        for index, row in enumerate(rows):
            # One known word may be a title or a row's text, unless the line is the first of full width.
            named = len(known & set(map(plain, row)))
            is_first_full = filled[index] >= usual and all(count < usual for count in filled[:index])
            if filled[index] and (named > 1 or is_first_full):
                candidates.append(((named, usual > 1, agreeing, -index), index, delimiter))
    _, index, delimiter = max(candidates, key=lambda candidate: candidate[0], default=((), 0, ","))
    return index, delimiter


def _rows(name: str, lines: list[str], start: int, delimiter: str) -> list[tuple[int, int, list[str]]]:
    """Each row's first line, last line and cells."""
    # Many TSV files, such as GLUE's, use no quoting: each line is a row, and its quotation marks are text.
    could_be_bare = delimiter == "\t" and len({line.count("\t") for line in lines[start:] if line.strip()}) == 1
    reader, rows, last = _reader(lines[start:], delimiter, strict=True), [], start
    try:
        for cells in reader:
            rows.append((last + 1, last := start + reader.line_num, [cell.strip() for cell in cells]))
    except csv.Error:
        if not could_be_bare:
            raise Unsupported(
                f"{name}, line {last + 1}: a quotation mark opens a cell and does not close it at the cell's end. "
                'Put the whole cell in quotation marks, and double those inside it: "a ""fine"" film".'
            ) from None
    if could_be_bare and len(rows) < len(lines) - start:
        return [(n, n, [cell.strip() for cell in line.split("\t")]) for n, line in enumerate(lines[start:], start + 1)]
    return rows


def _delimited(name: str, text: str, dataset: DatasetConfig) -> Part:
    """Every cell stays text, so that `NA` and `null` are words like any other."""
    lines = io.StringIO(text).readlines()
    start, delimiter = _header(lines, dataset)
    (_, _, names), *body = _rows(name, lines, start, delimiter)
    for repeated, count in Counter(filter(None, names)).items():
        if count > 1:
            raise Unsupported(f"{name}, line {start + 1}: {count} columns are named {repeated}. Rename all but one.")
    width = max((index + 1 for index, cell in enumerate(names) if cell), default=0)
    rows, numbers, merged = [], [], []
    for first, last, cells in body:
        if any(cells[width:]):
            raise Unsupported(
                f"{name}, line {first} has {len(cells)} cells, and the header in line {start + 1} has {width}. Put "
                f"text that holds {delimiter!r} in quotation marks; or, if that is not the separator, "
                f"set {dataset.prefix}delimiter."
            )
        if any(cells):
            rows.append({key: cell for key, cell in zip(names, cells, strict=False) if key})
            numbers.append(first)
        if last > first and width > 1 and all(line.count(delimiter) >= width - 1 for line in lines[first - 1 : last]):
            merged.append(f"lines {first} to {last}")
    part = Part.of(name, rows, numbers)
    if titles := [line.strip() for line in lines[:start] if line.strip(f"{delimiter} \n")]:
        part.skipped.append(f"what stands above the header in line {start + 1} ({shown(titles[0])})")
    if blank := len(body) - len(rows):
        part.skipped.append(f"blank rows ({blank})")
    if merged:
        part.skipped.append(f"the line ends in {merged[0]}, which are one row unless a quotation mark was left open")
    return part


def _json_values(name: str, text: str) -> Iterator[tuple[int, Any]]:
    """Each top-level value with its line: one in a JSON file, and many in JSON Lines."""
    decoder, end, counted, line = json.JSONDecoder(), 0, 0, 1
    while (gap := _BETWEEN.match(text, end)) and gap.end() < len(text):
        line, counted = line + text.count("\n", counted, gap.end()), gap.end()
        try:
            value, end = decoder.raw_decode(text, gap.end())
        except json.JSONDecodeError as error:
            raise Unsupported(f"{name}, line {error.lineno}: this is not valid JSON ({error.msg}). Mend it.") from None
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
    if isinstance(value, dict) and value and not value.keys() & {"answers", "tokens", "words"}:
        lists = [item for item in value.values() if isinstance(item, list) and item and isinstance(item[0], dict)]
        if len(lists) == 1:
            return _squad(name, lists[0]) if "paragraphs" in lists[0][0] else lists[0]
        if all(isinstance(item, dict) for item in value.values()):  # as pandas writes them
            return [{key: item.get(row) for key, item in value.items()} for row in next(iter(value.values()))]
        are_columns = not lists and all(isinstance(item, list) for item in value.values())
        if are_columns and len(set(map(len, value.values()))) == 1:
            return [dict(zip(value, row, strict=True)) for row in zip(*value.values(), strict=True)]
    return value if isinstance(value, list) else [value]


def _json(name: str, text: str) -> Part:
    found = list(_json_values(name, text))
    rows = _records(name, found[0][1]) if len(found) == 1 else [value for _, value in found]
    lines = [line for line, _ in found] if len(found) > 1 else None
    for index, row in enumerate(rows):
        if not isinstance(row, dict):
            place = f"line {lines[index]}" if lines else f"row {index + 1}"
            raise Unsupported(f"{name}, {place}: {shown(row)} is not an object with named columns. Mend it.")
    return Part.of(name, rows, lines)


def _conll(name: str, text: str) -> Part:
    """A word on each line, with its tag last, and a blank line after each sentence."""
    sentences: dict[int, list[list[str]]] = {}  # by their first lines
    start = 0
    for number, line in enumerate(text.split("\n"), 1):
        fields = re.findall(r"[^ \t]+", line)
        if not fields or fields[0] == "-DOCSTART-" or (not start and re.match(r"# \S+ ?[=:] ", line)):
            start = 0
        elif len(fields) < 2:
            raise Unsupported(f"{name}, line {number}: {shown(line)} is not a word and its tag. Mend it.")
        else:
            sentences.setdefault(start := start or number, []).append(fields)
    rows = [{"tokens": [word[0] for word in s], "ner_tags": [word[-1] for word in s]} for s in sentences.values()]
    return Part.of(name, rows, list(sentences))


def read(path: Path, dataset: DatasetConfig, task: str) -> Part:
    name, suffix = str(path), path.suffix.lower()
    is_tagged = task == "token-classification"
    if suffix not in TABLE_SUFFIXES and not is_tagged:  # CoNLL files have names such as eng.testa
        raise Unsupported(
            f"The format of {path} is not known from its name. Use one of: {', '.join(TABLE_SUFFIXES)}, .parquet."
        )
    text = _text(path, dataset)
    if not text.strip():
        raise Unsupported(f"{path} is empty. Check the file.")
    if suffix in (".json", ".jsonl", ".ndjson"):
        return _json(name, text)
    lines = text.removesuffix("\n").split("\n")
    is_plain = suffix == ".txt" and not is_tagged
    known = {dataset.data_keys.primary or "text", *(dataset.ref_keys or ["label"])}
    has_header = "\t" in lines[0] and known & set(lines[0].lower().split("\t"))  # a spreadsheet's "Text" format
    if suffix in (".csv", ".tsv") or dataset.delimiter or (is_plain and has_header):
        return _delimited(name, text, dataset)
    return Part(name, {"text": lines}, len(lines), range(1, len(lines) + 1)) if is_plain else _conll(name, text)

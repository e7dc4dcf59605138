"""One text file as rows."""

import io
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from steadybench.config.dataset import TABLE_SUFFIXES, DatasetConfig
from steadybench.core.errors import Unsupported
from steadybench.hf.data import delimited
from steadybench.hf.data.table import Part, shown

_BETWEEN = re.compile(r"[\s\ufeff]*")  # files that were joined keep their byte-order marks


def _text(path: Path, dataset: DatasetConfig) -> str:
    try:
        data = path.read_bytes()
        return io.TextIOWrapper(io.BytesIO(data), dataset.encoding or json.detect_encoding(data)).read()
    except OSError as error:
        raise Unsupported(f"{path} cannot be read: {error.strerror}. Check the file.") from None
    except UnicodeError as error:
        line = data[: getattr(error, "start", 0)].count(b"\n") + 1
        raise Unsupported(
            f"{path}, line {line}: this is not {(dataset.encoding or 'utf-8').removesuffix('-sig')} text. Save the "
            f"file as UTF-8, or set {dataset.prefix}encoding (cp1252 for Windows in western Europe and the Americas)."
        ) from None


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
    rows: list[dict[str, list[str]]] = []
    starts, is_open = [], False
    for number, line in enumerate(text.split("\n"), 1):
        fields = re.findall(r"[^ \t]+", line)
        is_comment = not is_open and re.match(r"# \S+ ?[=:] ", line)
        if not fields or fields[0] == "-DOCSTART-" or is_comment:
            is_open = False
            continue
        if len(fields) < 2:
            raise Unsupported(f"{name}, line {number}: {shown(line)} is not a word and its tag. Mend it.")
        if not is_open:
            rows.append({"tokens": [], "ner_tags": []})
            starts.append(number)
            is_open = True
        rows[-1]["tokens"].append(fields[0])
        rows[-1]["ner_tags"].append(fields[-1])
    return Part.of(name, rows, starts)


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
    if suffix in (".csv", ".tsv") or dataset.delimiter:
        return delimited.read(name, text, dataset)
    if is_tagged or suffix != ".txt":
        return _conll(name, text)
    lines = text.removesuffix("\n").split("\n")
    known = [dataset.data_keys.primary or "text", *(dataset.ref_keys or ["label"])]
    if "\t" in lines[0] and set(known) & set(lines[0].lower().split("\t")):  # a spreadsheet's "Text" format
        return delimited.read(name, text, dataset)
    return Part(name, {"text": lines}, len(lines), range(1, len(lines) + 1))

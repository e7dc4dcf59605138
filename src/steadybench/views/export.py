"""Results for other programs. Each writer takes them one at a time, so their number does not matter."""

import csv
import json
from collections.abc import Iterable, Sequence
from typing import Any, TextIO

from steadybench.analysis.query import record
from steadybench.core.result import Result


def _cell(value: Any) -> Any:
    if isinstance(value, list | dict | bool):
        return json.dumps(value)
    # A spreadsheet would run text that starts like this as a formula.
    if isinstance(value, str) and value.lstrip(" ").startswith(("=", "+", "-", "@", "\t", "\r")):
        return f"'{value}"
    return value


def write_csv(results: Iterable[Result], columns: Sequence[str], stream: TextIO) -> None:
    writer = csv.writer(stream, lineterminator="\n")
    writer.writerow(map(_cell, columns))
    for result in results:
        flat = record(result)
        writer.writerow(_cell(flat.get(column)) for column in columns)


def write_jsonl(results: Iterable[Result], stream: TextIO) -> None:
    for result in results:
        stream.write(json.dumps(result.to_dict()) + "\n")


def write_json(results: Iterable[Result], stream: TextIO) -> None:
    stream.write("[")
    for index, result in enumerate(results):
        stream.write(f"{',' if index else ''}\n{json.dumps(result.to_dict())}")
    stream.write("\n]\n")

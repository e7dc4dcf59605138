"""CSV and TSV as people save them. Every cell stays text, so that `NA` and `null` are words like any other."""

import csv
import io
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice

from steadybench.config.dataset import DatasetConfig
from steadybench.core.errors import Unsupported
from steadybench.hf.data import columns
from steadybench.hf.data.table import Part, plain, shown

_DELIMITERS = ",\t;|"
_HEADER_WITHIN = 30  # lines


def _cells(line: str, delimiter: str) -> list[str]:
    with suppress(csv.Error):
        return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])]
    return []


def _header(lines: list[str], dataset: DatasetConfig) -> tuple[int, str]:
    """Its index and delimiter. It is the first line that is about as wide as the rows, best with a known name in it."""
    known = set(map(plain, columns.expected(dataset)))
    candidates = []
    for delimiter in dataset.delimiter or _DELIMITERS:
        rows = [_cells(line, delimiter) for line in islice(lines, _HEADER_WITHIN)]
        filled = [sum(map(bool, row)) for row in rows]
        usual, agreeing = Counter(filter(None, reversed(filled))).most_common(1)[0] if any(filled) else (0, 0)
        for index, row in enumerate(rows):
            # One known word may be a title or a row's text, unless the line is the first of full width.
            named = len(known & set(map(plain, row)))
            is_first_full = filled[index] >= usual and all(count < usual for count in filled[:index])
            if filled[index] and (named > 1 or is_first_full):
                candidates.append(((named, usual > 1, agreeing, -index), index, delimiter))
    _, index, delimiter = max(candidates, key=lambda candidate: candidate[0], default=((), 0, ","))
    return index, delimiter


def _quoted(name: str, lines: list[str], start: int, delimiter: str) -> Iterator[tuple[int, int, list[str]]]:
    """Each row's first line, last line and cells."""
    csv.field_size_limit(2**31 - 1)
    reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True, strict=True)
    first = start + 1
    try:
        for cells in reader:
            yield first, start + reader.line_num, cells
            first = start + reader.line_num + 1
    except csv.Error:
        raise Unsupported(
            f"{name}, line {first}: a quotation mark opens a cell and does not close it at the cell's end. "
            'Put the whole cell in quotation marks, and double those inside it: "a ""fine"" film".'
        ) from None


def _rows(name: str, lines: list[str], start: int, delimiter: str) -> list[tuple[int, int, list[str]]]:
    """Many TSV files, such as GLUE's, use no quoting: each line is a row, and its quotation marks are text."""
    bare = [(number, number, line.split(delimiter)) for number, line in enumerate(lines[start:], start + 1)]
    could_be_bare = delimiter == "\t" and len({len(cells) for _, _, cells in bare if "".join(cells).strip()}) == 1
    try:
        rows = list(_quoted(name, lines, start, delimiter))
    except Unsupported:
        if not could_be_bare:
            raise
        return bare
    return bare if could_be_bare and len(rows) < len(bare) else rows


def read(name: str, text: str, dataset: DatasetConfig) -> Part:
    lines = io.StringIO(text).readlines()
    start, delimiter = _header(lines, dataset)
    (_, _, names), *body = _rows(name, lines, start, delimiter)
    names = [cell.strip() for cell in names]
    for repeated, count in Counter(filter(None, names)).items():
        if count > 1:
            raise Unsupported(f"{name}, line {start + 1}: {count} columns are named {repeated}. Rename all but one.")
    width = max((index + 1 for index, cell in enumerate(names) if cell), default=0)
    rows, numbers, merged = [], [], []
    for first, last, cells in body:
        cells = [cell.strip() for cell in cells]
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

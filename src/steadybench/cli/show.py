"""`bench show`: print stored results."""

import argparse
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from steadybench.analysis import query
from steadybench.analysis.rows import Row, varying_keys
from steadybench.cli.arguments import Parser
from steadybench.core import store
from steadybench.core.errors import EXIT_FAILED, EXIT_OK, StoreError
from steadybench.views import document, export, point, sweep

_EXAMPLES = """\
A KEY is a metric (generate.ttft, memory.peak), a config key (backend.torch_dtype), an effective
value (effective.dtype), a group (quantization), status, latency or throughput.

the fastest point under 2 GiB:
  bench show runs/sweep --where 'memory.peak<2GiB' --sort latency --limit 1"""


def _options(arguments: list[str]) -> argparse.Namespace:
    parser = Parser("bench show", "Print stored results.", _EXAMPLES)
    parser.add_argument("places", nargs="+", metavar="DIR", help="output folders, or result files")
    parser.add_argument("--format", "-f", default="table", choices=["table", "markdown", "csv", "json", "jsonl"])
    parser.add_argument(
        "--where",
        "--filter",
        action="append",
        default=[],
        metavar="'KEY<VALUE'",
        help="with < <= > >= = !=; repeatable",
    )
    parser.add_argument("--sort", action="append", default=[], metavar="KEY", help="the best first; repeatable")
    parser.add_argument("--reverse", action="store_true", help="the worst first")
    parser.add_argument("--limit", type=int, metavar="N", help="only the first N")
    options = parser.parse_intermixed_args(arguments)
    if options.limit is not None and options.limit < 1:
        parser.error("--limit must be 1 or more")
    return options


@dataclass
class Selection:
    everything: list[Row] = field(default_factory=list)
    chosen: list[Row] = field(default_factory=list)
    columns: dict[str, None] = field(default_factory=dict)
    unreadable: int = 0


def _select(options: argparse.Namespace, conditions: list[query.Condition]) -> Selection:
    selection = Selection()
    ordered: list[tuple[list[Any], str, Row]] = []
    for path in store.find(Path(place).expanduser() for place in options.places):
        try:
            result = store.read(path)
            with store.reading(path):
                flat, row = query.record(result), Row.of(result)
        except StoreError as error:
            message = f"{error} It is left out; resume=true measures its point again."
            document.show([document.Line(message, "yellow", "warning")], sys.stderr)
            selection.unreadable += 1
            continue
        selection.columns |= dict.fromkeys(flat)
        selection.everything.append(row)
        if all(condition.holds(flat) for condition in conditions):
            ordered.append(([query.sort_key(flat, key) for key in options.sort], result.created_at, row))
    for key in [*options.sort, *(condition.key for condition in conditions)]:
        query.require_known(key, selection.columns)
    ordered.sort(key=lambda entry: entry[:2], reverse=options.reverse)
    ordered.sort(key=lambda entry: any(key[0] == 2 for key in entry[0]))  # what was not measured is never the answer
    selection.chosen = [row for _, _, row in ordered[: options.limit]]
    return selection


def main(arguments: list[str]) -> int:
    options = _options(arguments)
    conditions = [query.Condition.parse(text) for text in options.where]
    selection = _select(options, conditions)
    results = (store.read(row.path) for row in selection.chosen if row.path)
    if selection.everything and not selection.chosen:
        print(f"None of the {len(selection.everything)} results meets the conditions.", file=sys.stderr)
    if options.format == "csv":
        export.write_csv(results, list(selection.columns), sys.stdout)
    elif options.format in ("json", "jsonl"):
        (export.write_json if options.format == "json" else export.write_jsonl)(results, sys.stdout)
    elif selection.chosen:
        if len(selection.everything) == 1:
            result = next(results)
            with store.reading(result.path or Path()):
                report = point.describe(result)
        else:
            asked = [*options.sort, *(condition.key for condition in conditions)]
            report = sweep.describe(selection.chosen, varying_keys(selection.everything), asked)
        if options.format == "markdown":
            sys.stdout.write(document.markdown(report))
        else:
            document.show(report, sys.stdout)
    return EXIT_FAILED if selection.unreadable else EXIT_OK

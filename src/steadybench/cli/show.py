"""`bench show`: print stored results."""

import argparse
import sys
from collections.abc import Iterator
from pathlib import Path

from steadybench.analysis import query
from steadybench.analysis.rows import Row, varying_keys
from steadybench.cli.arguments import Parser, user_path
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
    parser.add_argument("places", nargs="+", type=user_path, metavar="DIR", help="output folders, or result files")
    parser.add_argument("--format", "-f", default="table", choices=["table", "markdown", "csv", "json", "jsonl"])
    parser.add_repeatable("--where", "--filter", metavar="'KEY<VALUE'", help="with < <= > >= = !=; repeatable")
    parser.add_repeatable("--sort", metavar="KEY", help="the best first; repeatable")
    parser.add_argument("--reverse", action="store_true", help="the worst first")
    parser.add_argument("--limit", type=int, metavar="N", help="only the first N")
    options = parser.parse_intermixed_args(arguments)
    if options.limit is not None and options.limit < 1:
        parser.error("--limit must be 1 or more")
    return options


def _readable(paths: list[Path]) -> Iterator[tuple[query.Record, str, Row]]:
    """Each result's flat record, its date and its row."""
    for path in paths:
        try:
            result = store.read(path)
            with store.reading(path):
                found = query.record(result), result.created_at, Row.of(result)
            yield found
        except StoreError as error:
            message = f"{error} It is left out; resume=true measures its point again."
            document.show([document.Line(message, "yellow", "warning")], sys.stderr)


def main(arguments: list[str]) -> int:
    options = _options(arguments)
    conditions = [query.Condition(text) for text in options.where]
    asked, paths = [*options.sort, *(condition.key for condition in conditions)], store.find(options.places)
    everything, ordered = [], []
    columns: dict[str, None] = {}
    for flat, created_at, row in _readable(paths):
        columns |= dict.fromkeys(flat)
        everything.append(row)
        if all(condition.holds(flat) for condition in conditions):
            ordered.append(([query.sort_key(flat, key) for key in options.sort], created_at, row))
    for key in asked:
        query.require_known(key, columns)
    ordered.sort(key=lambda entry: entry[:2], reverse=options.reverse)
    ordered.sort(key=lambda entry: any(key[0] == 2 for key in entry[0]))  # what was not measured is never the answer
    chosen = [row for _, _, row in ordered[: options.limit]]
    results = (store.read(row.path) for row in chosen if row.path)
    if everything and not chosen:
        print(f"None of the {len(everything)} results meets the conditions.", file=sys.stderr)
    if options.format == "csv":
        export.write_csv(results, list(columns), sys.stdout)
    elif options.format in ("json", "jsonl"):
        (export.write_json if options.format == "json" else export.write_jsonl)(results, sys.stdout)
    elif chosen:
        if len(everything) == 1:
            result = next(results)
            with store.reading(result.path or Path()):
                report = point.describe(result)
        else:
            report = sweep.describe(chosen, varying_keys(everything), asked)
        if options.format == "markdown":
            sys.stdout.write(document.markdown(report))
        else:
            document.show(report, sys.stdout)
    return EXIT_FAILED if len(everything) < len(paths) else EXIT_OK

"""`bench report`: write stored results as one HTML file."""

import sys
from pathlib import Path

from steadybench.cli.arguments import Parser
from steadybench.core import store
from steadybench.core.errors import EXIT_FAILED, EXIT_OK
from steadybench.views.document import printable

_DESCRIPTION = """\
Write stored results, gates and tradeoffs as one HTML file that works offline.

example:
  bench report runs/llama_bnb -o report.html"""
_EXIT_CODES = "Exit codes: 0 written, 1 a file was left out or none could be written, 2 refused."


def main(arguments: list[str]) -> int:
    parser = Parser("bench report", _DESCRIPTION, _EXIT_CODES)
    parser.add_argument("places", nargs="+", metavar="DIR", help="output folders, or result and verdict files")
    parser.add_argument("--output", "-o", default="report.html", metavar="FILE", help="where to write it (report.html)")
    options = parser.parse_intermixed_args(arguments)
    output = Path(options.output).expanduser()
    if output.is_dir() or output.suffix == ".json":  # which could be a result, and those are never destroyed
        parser.error(f"-o {output} is {'a folder' if output.is_dir() else 'a JSON file'}. Give a name such as out.html")

    from steadybench.studies import write
    from steadybench.views.html.page import FILES, Report

    report = Report(store.find((Path(place).expanduser() for place in options.places), FILES))
    for message in report.unreadable:
        print(f"warning: {printable(message)} It is left out.", file=sys.stderr)
    write(output, report.html())
    print(f"Report: {output}", file=sys.stderr)
    return EXIT_FAILED if report.unreadable else EXIT_OK

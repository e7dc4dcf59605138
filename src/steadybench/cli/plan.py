"""`bench plan`: check every point and list them."""

import sys

from steadybench.analysis.rows import Row, varying_keys
from steadybench.cli.arguments import Parser, composer_for
from steadybench.compose.cluster import launcher_kind
from steadybench.compose.grid import Grid
from steadybench.errors import EXIT_OK
from steadybench.points import Plan, plan
from steadybench.render import document, units
from steadybench.render.document import Document, Line, Table
from steadybench.render.sweep import footnotes, setting_text, short_names
from steadybench.result import Result
from steadybench.runner import folder_of


def _rows(checked: Plan) -> list[Row]:
    rows = []
    for point in checked:
        experiment = point.experiment
        stored = folder_of(experiment).result.exists()
        outline = Result(
            status="unsupported" if experiment.refusal else "has a result" if stored else "new",
            error={"message": experiment.refusal} if experiment.refusal else None,
            settings=experiment.settings(),
            config=experiment.stored(),
            warnings=experiment.notices,
        )
        rows.append(Row.of(outline))
    return rows


def _describe(checked: Plan) -> Document:
    rows = _rows(checked)
    keys = varying_keys(rows) or [key for key in rows[0].settings if not key.endswith(".name") or "quant" in key]
    table = Table(["#", *short_names(keys), "state"], "r" + "l" * (len(keys) + 1))
    for number, row in enumerate(rows, 1):
        table.rows.append([str(number), *(setting_text(row.setting(key)) for key in keys), row.status])
    folders = ", ".join(map(str, checked.folders))
    title = f"{units.counted(len(checked), 'point')}, {units.counted(checked.trials, 'trial')}, into {folders}"
    closing: Document = []
    if checked.repeats:
        closing.append(
            Line(f"left out {units.counted(checked.repeats, 'point')} equal to an earlier one.", "cyan", "note")
        )
    if any(row.status == "has a result" for row in rows):
        closing.append(Line("resume=true skips a point whose result is ok and still holds.", "cyan", "note"))
    return [Line(title, "bold"), Line(), table, Line(), *footnotes(rows), *closing]


def main(arguments: list[str]) -> int:
    parser = Parser("bench plan", "Check a run or a sweep and list its points. Nothing runs, and nothing is written.")
    parser.add_config_arguments()
    parser.add_argument("--no-estimates", action="store_true", help="only check and list: read no model's shape")
    options = parser.parse_intermixed_args(arguments)
    grid = Grid(composer_for(options), options.overrides, options.multirun)
    launcher_kind(grid)
    description = _describe(plan(grid))
    for note in grid.notes:
        print(note, file=sys.stderr)
    document.show(description, sys.stdout)
    return EXIT_OK

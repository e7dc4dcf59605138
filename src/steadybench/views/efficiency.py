"""How near a point runs to the machine's limits."""

from steadybench.analysis.metrics import bounds, pressures
from steadybench.analysis.rows import Figure
from steadybench.core import samples
from steadybench.core.metrics import METRICS
from steadybench.core.result import Rank, Result
from steadybench.views import units
from steadybench.views.document import Document, Line, Table

_NEAR = 0.4  # of a limit; below that, most of the time goes elsewhere
_ROWS = (("flops", "efficiency.flops", "efficiency.mfu"), ("bandwidth", "efficiency.bandwidth", "efficiency.mbu"))


def _table(result: Result, ranks: list[Rank]) -> Table:
    nearest = bounds(result)
    table = Table(["Efficiency", "Work", "Achieved", "This machine's limit", "Share", "Bound by"], "lrrrrl")
    for kind, rate_name, share_name in _ROWS:
        if not (figure := Figure.of(result.metrics.get(rate_name, {}))):
            continue
        phase = samples.phase_of(ranks, kind)
        rate, unit, digits = figure.value, figure.unit, figure.digits
        work = units.quantity(samples.amount(ranks, kind, phase), unit.removesuffix("/s"))
        row = [{"decode": "Decoding step"}.get(phase, phase.capitalize()), work, units.quantity(rate, unit, digits)]
        if (share := result.value(share_name)) is not None:
            dtypes = " and ".join(ranks[0]["work"].get("dtypes") or [ranks[0]["work"]["dtype"]])
            limit = units.quantity(rate / share, unit) + (f" in {dtypes}" if kind == "flops" else "")
            row += [limit, f"{units.quantity(share, 'share', 2)} {METRICS[share_name].label}", nearest.get(phase, "")]
        table.rows.append(row)
    columns = max(map(len, table.rows), default=0)
    rows = [[*row, *[""] * (columns - len(row))] for row in table.rows]
    return Table(table.headers[:columns], table.align[:columns], list(rows))


def _missing(result: Result) -> Document:
    labels: dict[str, list[str]] = {}
    for name, definition in METRICS.items():
        if name.startswith("efficiency.") and (reason := result.metrics.get(name, {}).get("unavailable")):
            labels.setdefault(reason, []).append(definition.label)
    lines: Document = []
    for reason, names in labels.items():
        whole = METRICS["efficiency.flops"].label in names
        subject = "Efficiency is" if whole else f"{' and '.join(names)} {'are' if names[1:] else 'is'}"
        lines.append(Line(f"{subject} unavailable, because {reason}.", "cyan", "note"))
    return lines


def describe(result: Result) -> Document:
    if not any(name.startswith("efficiency.") for name in result.metrics):
        return []
    notes = _missing(result)
    ranks = next((trial["ranks"] for trial in result.trials if all("work" in rank for rank in trial["ranks"])), None)
    if not ranks:
        return notes
    if far := [phase for phase, both in pressures(result).items() if max(both.values()) < _NEAR]:
        text = "most of the time goes to other things, such as Python, small operators or unpacking weights."
        notes.append(Line(f"In {' and '.join(far)} neither limit is near: {text}", "cyan", "note"))
    if any(rank["work"].get("limits", {}).get("busy") for rank in ranks):
        text = "The machine was busy while its limits were probed, so they may be too low and the shares too high."
        notes.append(Line(text, "cyan", "note"))
    table = _table(result, ranks)
    return [table, Line(), *notes] if table.rows else notes

"""A point's scores and drift."""

from collections.abc import Iterator
from typing import Any

from steadybench.core.metrics import definition, is_score
from steadybench.core.result import Result
from steadybench.core.samples import scored
from steadybench.views import units
from steadybench.views.document import Document, Line, Table


def _origin(record: dict[str, Any]) -> Iterator[str]:
    examples = units.counted(record["examples"], "example")
    if record["kind"] == "drift":
        yield f"Drift from the float32 model on {record['data']} ({examples})"
        return
    of = f" of {record['available']:,}" if record["available"] != record["examples"] else ""
    labels = f" → {record['label_column']}" if "label_column" in record else ""
    yield f"{record['data']}, {record['split']}: {examples}{of} · {' + '.join(record['inputs'])}{labels}"
    if renamed := [f"{own} → {name}" for own, name in record.get("labels", {}).items() if own.lower() != name.lower()]:
        yield f"Labels: {', '.join(renamed)}"
    if record["kind"].endswith("classes") and record["scores"].keys() & {"f1", "precision", "recall"}:
        over = f"of the label {record['positive']}" if "positive" in record else "means over the labels"
        yield f"F1, precision and recall are {over}"


def describe(result: Result) -> Document:
    found = scored(result.trials)
    if not found:
        return []
    table, missing = Table(["Score", "Value", "95% interval"], "lrr"), []
    for name, metric in result.metrics.items():
        if not is_score(name):
            continue
        label = definition(name).label
        if metric["value"] is None:
            missing.append(Line(f"{label} is unavailable, because {metric['unavailable']}.", "cyan", "note"))
        else:
            bounds = " – ".join(units.figure(name, bound) for bound in metric.get("interval", ()))
            table.rows.append([label, units.figure(name, metric["value"]), bounds])
    scores: Document = [Line(), table] if table.rows else []
    return [*map(Line, _origin(found[0])), *scores, *missing, Line()]

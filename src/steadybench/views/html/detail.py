"""One point's own part of the report: its figures, samples, profile, command and environment."""

import json
import shlex
from collections.abc import Mapping
from typing import Any

from steadybench.config.experiment import flatten
from steadybench.core.result import Result
from steadybench.views import point, profile, units
from steadybench.views.document import Line
from steadybench.views.html import markup, samples


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _facts(data: Mapping[str, Any]) -> dict[str, str]:
    return {key: _text(value) for key, value in flatten(data).items() if value not in (None, [])}


def surroundings(result: Result) -> dict[str, str]:
    """The environment in the few lines that most readers want."""
    found, libraries = result.environment, result.environment.get("libraries", {})
    cpu, memory, git = found.get("cpu"), found.get("memory", {}), found.get("git")
    size = memory.get("cgroup_limit") or memory.get("total")
    lines = {
        "CPU": cpu and f"{cpu['model']}, {cpu['available_cores']:g} of {cpu['logical_cores']} cores",
        "Memory": size and units.quantity(size, "B"),
        "GPUs": ", ".join(str(gpu["name"]) for gpu in found.get("gpus", ())),
        "System": found.get("platform"),
        "Python": found.get("python"),
        "Libraries": ", ".join(f"{name} {version}" for name, version in libraries.items()),
        "Variables": " ".join(f"{name}={value}" for name, value in found.get("variables", {}).items()),
        "Commit": git and f"{git['commit'][:12]}{', with changes' * bool(git['dirty'])}",
    }
    return {name: str(text) for name, text in lines.items() if text}


def detail(result: Result, most_marks: int) -> dict[str, Any]:
    charts, found, brief = samples.charts(result, most_marks), profile.profile_of(result), profile.describe(result)
    blocks = [block for block in point.describe(result) if block not in brief]
    # The lines before the first gap name what ran.
    heading = next((i for i, block in enumerate(point.describe(result)) if block == Line()), 1)
    html = markup.render(
        "point.html",
        heading=blocks[:heading],
        blocks=blocks[heading:],
        charts=charts,
        profile=found and [profile.operators(found), profile.trace_line(result, found)],
        command=shlex.join(result.command),
        facts={
            "Settings": _facts(result.settings),
            "What ran, read from the loaded model": _facts(result.effective),
            "Its whole environment": _facts({"measured_at": result.created_at, **result.environment}),
        },
    )
    return {"html": html, "charts": charts}

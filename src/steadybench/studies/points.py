"""The points of a command, checked before any of them runs."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from steadybench.config.experiment import Experiment
from steadybench.core.errors import Unsupported


@dataclass
class Point:
    experiment: Experiment
    command: list[str]  # measures this point alone; it holds no secret
    label: str = ""  # the swept overrides


@dataclass
class Plan:
    """It holds positions and not points, so that a large sweep takes no more memory than a small one."""

    source: Sequence[Point]
    positions: list[int] = field(default_factory=list)
    folders: dict[Path, None] = field(default_factory=dict)
    trials: int = 0
    repeats: int = 0  # points left out because they equal an earlier one

    def __iter__(self) -> Iterator[Point]:
        return (self.source[position] for position in self.positions)

    def __len__(self) -> int:
        return len(self.positions)


def plan(source: Sequence[Point]) -> Plan:
    """Raises ConfigError for a typo in any point, and when no point can run."""
    checked = Plan(source)
    seen: set[str] = set()
    for position, point in enumerate(source):
        experiment = point.experiment
        place = f"{experiment.folder}/{experiment.point()}"
        if place in seen:
            checked.repeats += 1
            continue
        seen.add(place)
        checked.positions.append(position)
        checked.folders[experiment.folder] = None
        checked.trials += 0 if experiment.refusal else experiment.scenario.trials
    if not checked.trials:
        raise Unsupported(str(source[0].experiment.refusal))
    return checked

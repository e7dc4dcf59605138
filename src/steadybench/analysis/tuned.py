"""What `bench tune` concludes. It is plain data, and `--json` writes it as it is."""

from dataclasses import asdict, dataclass, field
from typing import Any

from steadybench.core.errors import EXIT_FAILED, EXIT_INCONCLUSIVE, EXIT_INTERRUPTED, EXIT_OK, EXIT_REFUSED
from steadybench.core.result import Notice

SCHEMA_VERSION = 1


@dataclass(kw_only=True)
class Standing:
    """One point. Its `gain` is over the leader, so it is at most 0: a fraction, positive when better."""

    overrides: list[str]  # the swept ones
    fate: str  # leader, finalist, raced, screened, hopeless, same, out_of_bounds, or the status of its failure
    reason: str | None = None
    value: float | None = None  # of the objective, in the screen
    gain: float | None = None
    interval: list[float] | None = None
    heats: int = 0
    figures: dict[str, float] = field(default_factory=dict)  # of the bounds and of memory, in the screen
    result: str | None = None  # the file that holds the screen's trial
    is_confirmed: bool = False  # in a search for capacity: its figures are those of a fresh and longer trial
    number: int = 0  # that result's, in the output folder


@dataclass(kw_only=True)
class Best:
    overrides: list[str]
    gain: float | None = None  # over the reference: a fraction, positive when better
    interval: list[float] | None = None  # 95%
    is_reference: bool = False
    command: list[str] = field(default_factory=list)
    config: str = ""  # the path of best.yaml


@dataclass
class Key:
    """What changing one key alone does to the leader."""

    name: str
    mattered: bool | None  # None if the data cannot tell
    overrides: list[str] = field(default_factory=list)  # the change that costs the most
    gain: float | None = None  # of that; None if it breaks a bound or does not run


@dataclass(kw_only=True)
class Capacity:
    """Of one setting of the swept keys other than the load."""

    key: str  # scenario.rate or scenario.concurrency
    overrides: list[str]  # that setting
    load: float | None  # the answer; None if there is none, or the search did not end, or the client was the limit
    kept: float | None  # the highest load that kept the bounds
    missed: float | None  # the lowest that did not
    reason: str | None  # why not
    limited_by: str  # the server, the client, or the range that was given


@dataclass(kw_only=True)
class Tuning:
    objective: str
    threshold: float
    where: list[str] = field(default_factory=list)
    verdict: str = "undecided"
    best: Best | None = None
    reference: Standing | None = None
    reference_is_config: bool = False  # or else it is the first point that ran
    tied: list[list[str]] = field(default_factory=list)  # the overrides of those that are as good as the leader
    keys: list[Key] = field(default_factory=list)
    points: list[Standing] = field(default_factory=list)  # the best first
    capacities: list[Capacity] = field(default_factory=list)  # where the load on a server was searched
    space: int | None = None  # the points that there are; None if an interval makes them countless
    heats: int = 0
    seconds: float = 0
    warnings: list[Notice] = field(default_factory=list)
    command: list[str] = field(default_factory=list)
    created_at: str = ""
    interrupted: bool = False
    is_complete: bool = True  # whether every point had its chance

    @property
    def exit_code(self) -> int:
        if self.interrupted:
            return EXIT_INTERRUPTED
        if self.verdict == "none":
            return EXIT_REFUSED if {point.fate for point in self.points} == {"unsupported"} else EXIT_FAILED
        return EXIT_INCONCLUSIVE if self.verdict == "undecided" else EXIT_OK

    def warn(self, code: str, message: str) -> None:
        if (notice := Notice(code=code, message=message)) not in self.warnings:
            self.warnings.append(notice)

    def to_dict(self) -> dict[str, Any]:
        return {"schema_version": SCHEMA_VERSION, "verdict": self.verdict, "exit_code": self.exit_code, **asdict(self)}

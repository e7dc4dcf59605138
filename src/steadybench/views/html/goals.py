"""The ways in which one point can beat its rivals, and whether a lead is more than noise."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from steadybench.analysis.rows import within_noise
from steadybench.analysis.verdicts.verdict import Scale
from steadybench.core import store
from steadybench.core.errors import StoreError
from steadybench.core.metrics import definition, is_score
from steadybench.views.html.entries import LATENCY, Entry, figure_text, label_of

_MEMORY_NOISE = 0.02


@dataclass
class Goal:
    metric: str
    title: str
    claim: str  # completes "This point …"
    is_noise: Callable[[Entry, Entry], bool]

    def ranked(self, entries: list[Entry]) -> list[Entry]:
        sign = -1 if definition(self.metric).higher_is_better else 1
        able = (entry for entry in entries if self.metric in entry.figures)
        return sorted(able, key=lambda entry: sign * entry.figures[self.metric].value)

    def gap(self, entry: Entry, other: Entry) -> str:
        """How `entry` stands to `other`, to be followed by the name of the other."""
        ours, theirs = entry.figures[self.metric], other.figures[self.metric]
        if is_score(self.metric) or not (ours.value and theirs.value):
            values = " against ".join(figure_text(self.metric, figure) for figure in (ours, theirs))
            return f"{label_of(self.metric)} {values} for"
        what, ratio = "time" if self.metric == LATENCY else "memory", ours.value / theirs.value
        if ratio >= 2:
            return f"{ratio:,.1f}× the {what} of"
        if what == "time" and ratio <= 0.5:
            return f"{1 / ratio:,.1f}× as fast as"
        return f"{abs(ratio - 1):.0%} {'more' if ratio > 1 else 'less'} {what} than"


SPEED = Goal(LATENCY, "Fastest", "is the fastest", lambda a, b: within_noise(a.figures[LATENCY], b.figures[LATENCY]))


def memory_metric(entries: list[Entry]) -> str | None:
    """The figure that means the same for all of them. A peak depends on the device, and on how a worker started."""
    measured = [entry for entry in entries if any(name.startswith("memory.") for name in entry.figures)]
    on_gpu = any("memory.device_peak" in entry.figures for entry in measured)
    alike = len({entry.row.start_method for entry in measured}) == 1 and measured[0].row.start_method != "inline"
    names = [*(["memory.device_peak"] if on_gpu else ["memory.peak"] * alike), "memory.weights"]
    return next((name for name in names if measured and all(name in entry.figures for entry in measured)), None)


def memory_goal(name: str) -> Goal:
    def is_noise(a: Entry, b: Entry) -> bool:
        low, high = sorted(entry.figures[name] for entry in (a, b))
        overlap = bool(low.bounds and high.bounds and low.bounds[1] >= high.bounds[0])
        return overlap or high.value - low.value <= Scale(name, _MEMORY_NOISE, low.value).limit

    return Goal(name, "Least memory", "needs the least memory", is_noise)


def _quality_goal(name: str) -> Goal:
    def is_noise(a: Entry, b: Entry) -> bool:
        from steadybench.analysis.quality_difference import paired

        assert a.scored and a.scored.row.path and b.scored and b.scored.row.path
        if a.figures[name].value == b.figures[name].value:
            return True
        try:
            with store.reading(a.scored.row.path):
                difference = paired(store.read(a.scored.row.path), store.read(b.scored.row.path), name)
            return difference.low <= 0 <= difference.high
        except StoreError:  # no example can be paired, so only the two intervals can tell
            low, high = sorted((a.figures[name], b.figures[name]), key=lambda figure: figure.value)
            return max(low.bounds or [low.value]) >= min(high.bounds or [high.value])

    return Goal(name, "Best quality", "has the best quality", is_noise)


def goals_for(rivals: list[Entry]) -> Iterator[Goal]:
    """Those on which two or more of them were measured."""
    memory, scored = memory_metric(rivals), [entry for entry in rivals if entry.scored]
    goals = [SPEED]
    if len({entry.scored.work.inputs for entry in scored if entry.scored}) == 1:
        shared = [name for name in scored[0].scores if all(name in entry.figures for entry in scored)]
        goals += map(_quality_goal, shared[:1])
    goals += [memory_goal(memory)] if memory else []
    return (goal for goal in goals if len(goal.ranked(rivals)) > 1)

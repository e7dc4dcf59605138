"""Times two experiments in turns, and stores each as an ordinary result with one trial for each pair of processes."""

import math
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from itertools import accumulate, pairwise
from statistics import median

from steadybench.analysis.assemble import assemble
from steadybench.config.scenario import InferenceConfig
from steadybench.core import store
from steadybench.core.result import Notice, Result, Trial
from steadybench.core.samples import latencies
from steadybench.launchers.base import Launchers, Report
from steadybench.measure.session import Progress
from steadybench.studies.bench.heat import MOST_TURNS, Match, burst_for
from steadybench.studies.bench.player import Player, SideFailure
from steadybench.studies.resume import Resume
from steadybench.studies.sweep import folder_of
from steadybench.studies.tradeoff.sides import Sides

_SHORTEST_TURN = 0.25  # seconds; the cold calls after a switch must be few among a turn's


class _TimedMatch(Match):
    """Turns of equal time, in which each side makes `seconds` of calls in all."""

    def __init__(self, players: Sequence[Player], seconds: float, remark: Callable[[str, str], None]) -> None:
        super().__init__(players, timed=True, memory=True, apart="", remark=remark)
        self._seconds = seconds

    def _schedule(self, players: Sequence[Player]) -> tuple[int, int]:
        slowest = max(player.call_seconds for player in players)
        burst = burst_for(slowest)
        return burst, min(MOST_TURNS, max(2, 2 * int(self._seconds / max(_SHORTEST_TURN, burst * slowest) / 2)))

    def _turn(self, player: Player, burst: int, done: float) -> None:
        player.stint(burst, done * self._seconds)


def _pair_ids(result: Result) -> list[str | None]:
    return [trial["ranks"][0].get("turns", {}).get("pair") for trial in result.trials]


def kept(sides: Sides, resume: Resume) -> dict[str, Result] | None:
    """Stored results that still hold, if they took their turns with each other."""
    if not all(side.resume and resume.is_done(side, folder_of(side)) for side in sides.values()):
        return None
    results = {name: store.read(folder_of(side).result) for name, side in sides.items()}
    one, other = map(_pair_ids, results.values())
    return results if one == other and all(one) else None


def measure(sides: Sides, command: list[str], launchers: Launchers, report: Report) -> dict[str, Result]:
    """The stored results. If a side fails, only its failure is stored and returned."""
    scenario = next(iter(sides.values())).scenario
    assert isinstance(scenario, InferenceConfig)
    trials: dict[str, list[Trial]] = {name: [] for name in sides}
    remarks: list[Notice] = []
    failures: dict[str, tuple[str, str] | None] = dict.fromkeys(sides)

    def progress(event: Progress) -> None:
        done = min(map(len, trials.values()))
        report(Progress("timing", done, scenario.trials, event.phase))

    with ExitStack() as stack:
        folders = {name: folder_of(side) for name, side in sides.items()}
        for folder in folders.values():
            stack.enter_context(folder.held())
        players = [Player(name, sides[name], launchers, folders[name].log, progress, math.inf) for name in sides]
        match = _TimedMatch(
            players, scenario.duration, lambda code, text: remarks.append(Notice(code=code, message=text))
        )
        try:
            for number in range(1, scenario.trials + 1):
                progress(Progress(f"pair {number} of {scenario.trials}"))
                pair, name = match.play(), uuid.uuid4().hex[:12]
                for side, played in pair["sides"].items():
                    for rank in played["ranks"]:
                        rank["turns"]["pair"] = name
                        rank["warnings"] += remarks
                    trials[side].append(
                        Trial(
                            status="ok",
                            error=None,
                            started_at=pair["started_at"],
                            seconds=pair["seconds"],
                            start_method=played["start_method"],
                            ranks=played["ranks"],
                        )
                    )
        except SideFailure as failure:
            failures = {failure.side: (failure.status, str(failure))}
        results = {side: assemble(sides[side], command, trials[side], failed) for side, failed in failures.items()}
        for side, result in results.items():
            folders[side].save(result)
    return results


def _turn_medians(trial: Trial) -> Iterator[float]:
    times, ends = latencies(trial["ranks"]), accumulate(trial["ranks"][0]["turns"]["calls"], initial=0)
    return (median(times[start:end]) for start, end in pairwise(ends))


def speedups(slow: Result, fast: Result) -> list[float]:
    """One for each pair of processes: the median, over its turns, of the ratio of the two sides' median calls."""
    return [
        math.exp(median(math.log(a / b) for a, b in zip(*map(_turn_medians, trials), strict=True)))
        for trials in zip(slow.trials, fast.trials, strict=True)
    ]

"""Times two experiments in turns, and stores each as an ordinary result with one trial for each pair of processes."""

import math
import uuid
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import accumulate, pairwise
from statistics import median

from steadybench.analysis.assemble import assemble
from steadybench.config.scenario import InferenceConfig
from steadybench.core import store
from steadybench.core.result import Notice, Result, Trial
from steadybench.core.samples import latencies
from steadybench.measure.session import Progress
from steadybench.studies.bench.bench import Bench
from steadybench.studies.bench.match import Match
from steadybench.studies.bench.player import Entrant, EntrantFailure
from steadybench.studies.resume import Resume
from steadybench.studies.sweep import folder_of
from steadybench.studies.tradeoff.sides import Sides


def _pair_ids(result: Result) -> list[str | None]:
    return [trial["ranks"][0].get("turns", {}).get("pair") for trial in result.trials]


def kept(sides: Sides, resume: Resume) -> dict[str, Result] | None:
    """Stored results that still hold, if they took their turns with each other."""
    if not all(side.resume and resume.is_done(side, folder_of(side)) for side in sides.values()):
        return None
    results = {name: store.read(folder_of(side).result) for name, side in sides.items()}
    one, other = map(_pair_ids, results.values())
    return results if one == other and all(one) else None


def measure(sides: Sides, command: list[str], bench: Bench) -> dict[str, Result]:
    """The stored results. If a side fails, only its failure is stored and returned."""
    scenario = next(iter(sides.values())).scenario
    assert isinstance(scenario, InferenceConfig)
    trials: dict[str, list[Trial]] = {name: [] for name in sides}
    remarks: list[Notice] = []
    failures: dict[str, tuple[str, str] | None] = dict.fromkeys(sides)

    with ExitStack() as stack:
        folders = {name: folder_of(side) for name, side in sides.items()}
        for folder in folders.values():
            stack.enter_context(folder.held())
        entrants = [Entrant(sides[name], folders[name].log, name, quiet=True) for name in sides]
        match = Match(
            bench,
            entrants,
            lambda code, text: remarks.append(Notice(code=code, message=text)),
            seconds=scenario.duration,
        )
        try:
            for done in range(scenario.trials):
                bench.observer.progress(
                    Progress("timing", done, scenario.trials, f"pair {done + 1} of {scenario.trials}")
                )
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
        except EntrantFailure as failure:
            failures = {failure.entrant.name: (failure.status, str(failure))}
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

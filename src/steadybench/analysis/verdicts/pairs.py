"""A pair is one fresh worker for each side. This is its raw record, and the figures that are read from it."""

import json
from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from statistics import fmean, median
from typing import Any, NotRequired, TypedDict

from steadybench.analysis.metrics import compute
from steadybench.core import store
from steadybench.core.errors import StoreError
from steadybench.core.files import write_atomically
from steadybench.core.metrics import definition
from steadybench.core.result import Metric, Rank, Trial

SCHEMA_VERSION = 1
FEWEST_CALLS = 10  # of each side in a pair. Its workers are fresh, so shorter pairs might all end before a stall


class Side(TypedDict):
    settings: dict[str, Any]
    start_method: str
    ranks: list[Rank]  # their `calls` are those of all the turns, in order
    output: NotRequired[dict[str, Any]]


class Pair(TypedDict):
    schema_version: int
    started_at: str
    seconds: float
    mode: str  # `turns`, `paused` (turns, with the idle worker stopped) or `alternating` (whole processes)
    burst: int  # calls in a turn
    started_first: str
    first_in_turn: list[str]
    sides: dict[str, Side]


def save(folder: Path, number: int, pair: Pair) -> None:
    path, data = folder / f"pair-{number:04d}.json", store.encode(pair)
    with store.writing(path, rescue=data):
        write_atomically(path, data)


def read(folder: Path) -> list[Pair]:
    pairs: list[Pair] = [json.loads(path.read_bytes()) for path in sorted(folder.glob("pair-*.json"))]
    if any(pair["schema_version"] > SCHEMA_VERSION for pair in pairs):
        raise StoreError(f"{folder} holds pairs in a newer format than this release reads. Upgrade steadybench.")
    return pairs


def metrics_of(side: Side) -> dict[str, Metric]:
    return compute([Trial(status="ok", error=None, started_at="", seconds=0, start_method="", ranks=side["ranks"])])


def _turns(name: str, pair: Pair, side: str) -> list[list[list[float]]]:
    """A metric of calls, by turn and by call: a call has one sample, or one for each token."""
    ranks, burst = pair["sides"][side]["ranks"], pair["burst"]
    calls = [
        list(definition(name).samples([{**rank, "calls": rank["calls"][index : index + 1]} for rank in ranks]))
        for index in range(len(ranks[0]["calls"]))
    ]
    return [calls[start : start + burst] for start in range(0, len(calls), burst)]


def turn_values(name: str, pair: Pair, side: str) -> list[float]:
    """For each turn, its fastest call. A metric that a process has only once gives one value."""
    metric = definition(name)
    if metric.method is None:
        return [median(metric.samples(pair["sides"][side]["ranks"]))]
    best = max if metric.higher_is_better else min
    return [best(map(median, calls)) for calls in _turns(name, pair, side)]


def overall(name: str, samples: Sequence[float]) -> float:
    """Total time ÷ total work, or its inverse for a rate. Every stall counts in it."""
    return 1 / fmean(1 / rate for rate in samples) if definition(name).higher_is_better else fmean(samples)


def totals(name: str, pair: Pair, side: str) -> tuple[float, list[float]]:
    """The overall figure of all the turns, and that of each."""
    turns = [list(chain(*calls)) for calls in _turns(name, pair, side)]
    return overall(name, list(chain(*turns))), [overall(name, samples) for samples in turns]

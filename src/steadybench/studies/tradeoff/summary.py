"""The stored results of a tradeoff → its figures, as the plain data of `tradeoff.json`."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from statistics import geometric_mean, median
from typing import Any

from steadybench.analysis.assemble import timestamp
from steadybench.analysis.quality_difference import paired
from steadybench.analysis.verdicts.verdict import BASELINE
from steadybench.core import stats
from steadybench.core.result import Notice, Result, Trial
from steadybench.core.samples import latencies
from steadybench.studies.tradeoff.sides import OPTIMIZED, SIDES, Plan, with_run_file_keys

SCHEMA_VERSION = 1
Results = dict[str, Result]  # by side
# These concern one side's own times, and stay in its result. Taking turns keeps them out of the speed-up.
_OWN_TIMES = ("timing_drift", "outliers")
_ONCE = ("busy", "throttled")  # their wording differs in a figure from process to process


def _whole(results: Results) -> bool:
    return len(results) == len(SIDES) and all(result.ok for result in results.values())


def _files(results: Results) -> dict[str, str]:
    return {side: str(results[side].path) for side in SIDES}


def scores(results: Results) -> Iterator[dict[str, Any]]:
    old, new = results[BASELINE], results[OPTIMIZED]
    for name in (name for name in old.metrics if name.startswith("quality.")):
        row = {
            "metric": name,
            BASELINE: old.value(name),
            OPTIMIZED: new.value(name),
            "count": old.metrics[name].get("count"),
        }
        try:
            change, low, high = paired(old, new, name)
        except ValueError as error:
            yield row | {"difference": None, "interval": None, "reason": str(error), "results": _files(results)}
        else:
            yield row | {"difference": change, "interval": [low, high], "reason": None, "results": _files(results)}


def _turn_medians(trial: Trial) -> Iterator[float]:
    times, ends = latencies(trial["ranks"]), accumulate(trial["ranks"][0]["turns"]["calls"], initial=0)
    return (median(times[start:end]) for start, end in pairwise(ends))


def speedups(slow: Result, fast: Result) -> list[float]:
    """One for each pair of processes: the median, over its turns, of the ratio of the two sides' median calls."""
    return [
        math.exp(median(math.log(a / b) for a, b in zip(*map(_turn_medians, trials), strict=True)))
        for trials in zip(slow.trials, fast.trials, strict=True)
    ]


def speed(results: Results) -> dict[str, Any]:
    shapes, ratios = results[BASELINE].effective["input_shapes"], speedups(results[BASELINE], results[OPTIMIZED])
    return {
        "batch_size": shapes["batch_size"],
        "sequence_length": shapes.get("sequence_length"),
        **{side: results[side].value("forward.latency") for side in SIDES},
        "speedup": geometric_mean(ratios),
        "interval": list(stats.geometric_interval(ratios)),
        "pairs": len(ratios),
        "results": _files(results),
    }


@dataclass
class Findings:
    """Filled as the run goes, so that whatever ends it, what has been found can be reported."""

    plan: Plan
    command: list[str]
    scored: Results = field(default_factory=dict)
    timed: dict[str, Results] = field(default_factory=dict)  # by the shape's label
    interrupted: bool = False

    def _each(self) -> Iterator[tuple[str, str, Result]]:
        for step, results in {"scoring": self.scored, **self.timed}.items():
            yield from ((step, side, result) for side, result in results.items())

    @property
    def failures(self) -> list[dict[str, str]]:
        return [
            {
                "step": step,
                "side": side,
                "status": result.status,
                "message": with_run_file_keys(result.error["message"]),
                "log": str(result.path.with_name("worker.log")),
            }
            for step, side, result in self._each()
            if result.error and result.path
        ]

    def _warnings(self) -> list[Notice]:
        seen: dict[str, tuple[Notice, set[str]]] = {n["message"]: (n, set(SIDES)) for n in self.plan.run.notices}
        for _, side, result in self._each():
            for notice in result.warnings:
                if notice["code"] not in _OWN_TIMES:
                    key = notice["code"] if notice["code"] in _ONCE else notice["message"]
                    seen.setdefault(key, (notice, set()))[1].add(side)
        return [
            Notice(code=notice["code"], message=whose + with_run_file_keys(notice["message"]))
            for notice, sides in seen.values()
            for whose in ["" if len(sides) > 1 or notice["code"] in _ONCE else f"The {min(sides)} model: "]
        ]

    def to_dict(self) -> dict[str, Any]:
        run, timed = self.plan.run, list(filter(_whole, self.timed.values()))
        sample = next(iter(timed), self.scored if _whole(self.scored) else None)
        return {
            "schema_version": SCHEMA_VERSION,
            "status": "interrupted" if self.interrupted else "failed" if self.failures else "ok",
            "created_at": timestamp(),
            "command": self.command,
            "model": run.model_name_or_path,
            "task": run.task,
            "quantization_approach": run.quantization_approach,
            "dataset": {key: getattr(run.dataset, key) for key in ("path", "name", "eval_split")},
            "cpu": sample and sample[BASELINE].environment["cpu"],
            "effective": sample and {side: sample[side].effective for side in SIDES},
            "scores": list(scores(self.scored)) if _whole(self.scored) else [],
            "speeds": list(map(speed, timed)),
            "size": sample and {side: sample[side].value("memory.weights") for side in SIDES},
            "warnings": self._warnings(),
            "failures": self.failures,
        }

"""Which results are two sides of one point, and what differs between them apart from their figures."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from steadybench.analysis.rows import grouped
from steadybench.analysis.verdicts.verdict import Difference, Verdict
from steadybench.config.experiment import flatten, without
from steadybench.config.schema import Role
from steadybench.core.errors import ConfigError, suggest
from steadybench.core.result import Result

_WORK = (
    "task",
    "method",
    "input_shapes",
    "new_tokens",
    "load",
    "generated_tokens",
    "samples_per_step",
    "parameters",
    "inputs.tokens",
    "inputs.seconds",
)
_PASSING = ("load_average", "git.dirty")
_ROUNDING = 1e-3  # of the largest output value


def _under(key: str, prefixes: Sequence[str]) -> bool:
    return any(f"{key}.".startswith(f"{prefix}.") for prefix in prefixes)


def heeded(settings: Iterable[str], ignored: Sequence[str]) -> list[str]:
    """The keys that `--ignore` leaves. Raises ConfigError where it names none."""
    keys = dict.fromkeys(settings)
    for prefix in ignored:
        if not any(_under(key, [prefix]) for key in keys):
            raise ConfigError(f"--ignore {prefix} is set in none of the results. {suggest(prefix, keys, 'keys')}")
    return [key for key in keys if not _under(key, ignored)]


def _grouped(results: list[Result], roles: Sequence[Role] = (), ignored: Sequence[str] = ()) -> dict[str, list[Result]]:
    kept = ({k: v for k, v in without(result.settings, *roles).items() if not _under(k, ignored)} for result in results)
    return grouped(zip((json.dumps(settings, sort_keys=True) for settings in kept), results, strict=True))


def newest(results: list[Result]) -> list[Result]:
    """A point that was run again with more trials replaces itself."""
    alike = _grouped(results, ignored=["scenario.trials"]).values()
    return [max(group, key=lambda result: result.created_at) for group in alike]


def pair_up(
    old: list[Result], new: list[Result], ignored: Sequence[str]
) -> tuple[list[tuple[Result, Result]], list[Result], list[Result]]:
    """The pairs, then the results of each side that have no partner, or more than one."""
    heeded((key for result in (*old, *new) for key in result.settings), ignored)
    paired = []
    # Equal settings pair first. Those left may differ in how long they were measured, and then in where they ran.
    for roles, prefixes in (
        ([], ()),
        ([Role.EFFORT], ()),
        ([Role.EFFORT], ignored),
        ([Role.EFFORT, Role.PLACE], ignored),
    ):
        before, after = _grouped(old, roles, prefixes), _grouped(new, roles, prefixes)
        for key in [key for key, group in before.items() if len(group) == len(after.get(key, ())) == 1]:
            paired.append((before.pop(key)[0], after.pop(key)[0]))
        old, new = ([result for group in groups.values() for result in group] for groups in (before, after))
    if ignored and (both := next(filter(after.__contains__, before), None)):
        raise ConfigError(
            f"With --ignore {' '.join(ignored)}, {len(before[both])} of the baseline's results and {len(after[both])} "
            "of the candidate's are the same point, so it is unclear which to compare. Name the folders of two points."
        )
    return paired, old, new


def labels(results: Sequence[Result]) -> Callable[[Result], str]:
    """Names a point by the settings that tell it from the others."""
    keys = dict.fromkeys(key for result in results for key in result.settings)
    varying = [key for key in keys if any(r.settings.get(key) != results[0].settings.get(key) for r in results)]
    return lambda r: " ".join(f"{key}={r.settings.get(key, 'default')}" for key in varying) or r.point


def changed(baseline: dict[str, Any], candidate: dict[str, Any]) -> Iterator[tuple[str, Any, Any]]:
    old, new = flatten(baseline), flatten(candidate)
    return ((key, old.get(key), new.get(key)) for key in old | new if old.get(key) != new.get(key))


def contrast(verdict: Verdict, point: str, baseline: Result, candidate: Result) -> None:
    work = []
    for settings in (baseline.settings, candidate.settings):
        model = settings.get("model.name_or_path") or settings.get("model.factory") or settings.get("model.name")
        verdict.models += [model] if model and model not in verdict.models else []
    verdict.environment = candidate.environment
    verdict.created_at = max(verdict.created_at, candidate.created_at)
    for part, prefix in (("settings", ""), ("effective", "effective."), ("environment", "environment.")):
        for key, old, new in changed(vars(baseline)[part], vars(candidate)[part]):
            if key not in _PASSING:
                verdict.differences.append(Difference(point, prefix + key, old, new))
            if part == "effective" and _under(key, _WORK):
                work.append(f"{key} {old} against {new}")
    files = [side.environment.get("data_files") for side in (baseline, candidate)]
    rows = [side.effective.get("inputs", {}) for side in (baseline, candidate)]
    if rows[0].get("digest") != rows[1].get("digest"):
        seen = " against ".join(f"{side['rows']:,} rows" if side else "random inputs" for side in rows)
        verdict.remarks_on(point)(
            "different_inputs",
            f"The inputs differ ({seen}): scenario.inputs has changed, or other rows were taken from it. So the "
            "figures differ for that reason too. Measure both sides on the same file.",
        )
    elif all(rows) and files[0] != files[1]:
        message = "A data file has changed between the two sides, but the rows taken from scenario.inputs are the same."
        verdict.remarks_on(point)("data_changed", message)
    if work:
        verdict.remarks_on(point)(
            "different_work",
            f"The two sides did different work: {', '.join(work)}. If that is not the change under test, give both "
            "the same model and shapes.",
        )


def output_difference(baseline: dict[str, Any], candidate: dict[str, Any]) -> str | None:
    """From the sample of its output that each side of a pair gave."""
    old, new = baseline["values"], candidate["values"]
    if baseline["inputs"] != candidate["inputs"]:
        return "their inputs differ too"
    if baseline["shape"] != candidate["shape"]:
        return f"their shapes are {baseline['shape']} and {candidate['shape']}"
    if baseline["digest"] == candidate["digest"]:
        return None
    if not (old and new):
        return "they chose different tokens"
    if [value is None for value in old] != [value is None for value in new]:
        return "one has NaN or infinity where the other has a number"
    both = [(a, b) for a, b in zip(old, new, strict=True) if a is not None]
    gap = max((abs(a - b) for a, b in both), default=0)
    largest = max((max(abs(a), abs(b)) for a, b in both), default=0)
    return f"values differ by up to {gap / largest:.1%} of the largest" if gap > _ROUNDING * largest else None

"""What differs between two sides, apart from their figures."""

from collections.abc import Iterator
from typing import Any

from steadybench.analysis.verdicts.verdict import Difference, Verdict
from steadybench.config.experiment import flatten

_WORK = ("task", "method", "input_shapes", "new_tokens", "parameters")
_PASSING = ("load_average", "git.dirty")
_ROUNDING = 1e-3  # of the largest output value


def changed(baseline: dict[str, Any], candidate: dict[str, Any]) -> Iterator[tuple[str, Any, Any]]:
    old, new = flatten(baseline), flatten(candidate)
    return ((key, old.get(key), new.get(key)) for key in old | new if old.get(key) != new.get(key))


def contrast(verdict: Verdict, point: str, baseline: dict[str, Any], candidate: dict[str, Any]) -> None:
    """Each side is a map with its `settings`, `effective` and `environment`."""
    work = []
    for part, prefix in (("settings", ""), ("effective", "effective."), ("environment", "environment.")):
        for key, old, new in changed(baseline[part], candidate[part]):
            if key not in _PASSING:
                verdict.differences.append(Difference(point, prefix + key, old, new))
            if part == "effective" and key.partition(".")[0] in _WORK:
                work.append(f"{key} {old} against {new}")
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

"""Which of the machine's limits each phase of a call is nearest to."""

from statistics import median

from steadybench.core.result import Result
from steadybench.core.samples import shares


def pressures(result: Result) -> dict[str, dict[str, float]]:
    """For each phase that has a share: how much of its time each limit alone would take."""
    found = {}
    measured = [trial["ranks"] for trial in result.trials if trial["status"] == "ok"]
    for phase in ("forward", "prefill", "decode"):
        samples = {
            name: [share for ranks in measured for share in shares(ranks, kind, phase)]
            for name, kind in (("compute", "flops"), ("memory", "bandwidth"))
        }
        if all(values and max(values) <= 1 for values in samples.values()):
            found[phase] = {name: median(values) for name, values in samples.items()}
    return found


def bounds(result: Result) -> dict[str, str]:
    """The limit, `compute` or `memory`, that each phase would meet first."""
    return {phase: max(both, key=both.__getitem__) for phase, both in pressures(result).items()}

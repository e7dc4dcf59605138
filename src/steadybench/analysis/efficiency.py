"""Which of the machine's limits each phase of a call is nearest to."""

from collections.abc import Iterator
from statistics import median

from steadybench.core.metrics import METRICS
from steadybench.core.result import Notice, Result, Trial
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
        if all(samples.values()):
            found[phase] = {name: median(values) for name, values in samples.items()}
    return found


def bounds(result: Result) -> dict[str, str]:
    """The limit, `compute` or `memory`, that each phase would meet first."""
    return {phase: max(both, key=both.__getitem__) for phase, both in pressures(result).items()}


def notices(trials: list[Trial]) -> Iterator[Notice]:
    """A share above 100% never stands without its meaning."""
    causes = {
        "efficiency.mfu": "the model's kernels skip work that is counted, such as masked attention",
        "efficiency.mbu": "part of what a step reads stayed in the processor's cache",
    }
    for name, cause in causes.items():
        samples = [share for trial in trials for share in METRICS[name].samples(trial["ranks"])]
        if samples and median(samples) > 1:
            yield {
                "code": "above_limit",
                "message": f"{METRICS[name].label} is {median(samples):.0%}: the model beat the probe, so read it as "
                f"being at the limit. Either {cause}, or the probe met a slower moment of the machine. To probe again, "
                "delete the folder limits in steadybench's cache (~/.cache/steadybench, or STEADYBENCH_CACHE).",
            }

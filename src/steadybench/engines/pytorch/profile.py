"""A profile of one warm call: a Chrome trace, and the operators that took the most time.

It has a worker of its own. Before a trial's memory pass the profiler would add to the peak, and after it the
allocator makes calls slower than they were when timed.
"""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch.profiler import ProfilerActivity, profile

from steadybench.config.schema import locate
from steadybench.core.errors import Unsupported
from steadybench.measure.session import Progress, Session

_MOST_OPERATORS = 25


def _torch_operators(call: Callable[[], Any], trace: Path, on_gpu: bool) -> list[dict[str, Any]]:
    """Each has its own time, without that of the operators that it calls, so no time is counted twice."""
    with profile(activities=[ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * on_gpu]) as profiler:
        call()
    profiler.export_chrome_trace(str(trace))
    # A kernel's time is listed under its operator too. The kernels alone also cover those that no operator launched.
    return [
        {
            "name": event.key,
            "calls": event.count,
            "seconds": (event.self_device_time_total if on_gpu else event.self_cpu_time_total) / 1e6,
        }
        for event in profiler.key_averages()
        if not on_gpu or (event.device_type.name == "CUDA" and not event.is_user_annotation)
    ]


def take(session: Session, folder: str, name: str) -> dict[str, Any]:
    """Job: load, warm up and profile. The trace goes into `folder`, under a file name that starts with `name`."""
    scenario = session.scenario = locate(session.experiment.scenario.implementation)(session)
    scenario.start()
    session.report(Progress("profiling"))
    ranks, on_gpu = scenario.ranks, scenario.engine.devices()[0].type == "cuda"
    trace = Path(folder, f"{name}.rank{ranks.rank}.json" if ranks.world_size > 1 else f"{name}.json")
    staged = trace.with_name(f".{trace.name}")
    try:
        if session.experiment.backend.name == "pytorch":
            ranks.start_together()
            operators = _torch_operators(lambda: scenario.clock.time(scenario.call), staged, on_gpu)
        elif (operators := scenario.engine.own_profile(staged)) is None:
            raise Unsupported(f"The backend {session.experiment.backend.name} has no profiler.")
        operators = sorted((found for found in operators if found["seconds"] > 0), key=lambda found: -found["seconds"])
        if not operators:
            raise Unsupported(f"The profiler saw no {'GPU kernel; check that CUPTI works' if on_gpu else 'operator'}.")
        os.replace(staged, trace)
    finally:
        staged.unlink(missing_ok=True)
    return {
        "trace": trace.name,
        "device": "cuda" if on_gpu else "cpu",
        "seconds": sum(found["seconds"] for found in operators),
        "operators": operators[:_MOST_OPERATORS],
    }

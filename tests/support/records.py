"""Made-up records, for testing what is computed from them."""

from steadybench.analysis.assemble import assemble
from steadybench.config.experiment import Experiment
from steadybench.core.store import PointFolder
from steadybench.system import environment

EFFECTIVE = {
    "device": "cpu",
    "dtype": "float32",
    "attention": "sdpa",
    "threads": 2,
    "parameters": 1000,
    "quantized_modules": 0,
    "adapter_modules": 0,
    "compiled_graphs": 0,
    "bettertransformer": False,
    "world_size": 1,
    "task": "fill-mask",
    "method": "forward",
    "input_shapes": {"batch_size": 1},
}
ENVIRONMENT = environment.describe()


def rank(calls, **changes):
    """`calls` are latencies of forward calls, or whole records of generate calls."""
    calls = [call if isinstance(call, dict) else {"latency": call} for call in calls]
    return {
        "rank": 0,
        "method": "generate" if "new_tokens" in calls[0] else "forward",
        "batch_size": 1,
        "load": 0.5,
        "first_call": {"latency": 9.0},
        "warmup": [],
        "steady": True,
        "calls": calls,
        "cpu": None,
        "memory": {},
        "unavailable": {},
        "timings": {},
        "resolved": {},
        "effective": EFFECTIVE,
        "environment": ENVIRONMENT,
        "warnings": [],
        **changes,
    }


def trial(*ranks):
    return {
        "status": "ok",
        "error": None,
        "started_at": "",
        "seconds": 1,
        "start_method": "spawn",
        "ranks": list(ranks),
    }


def save(root, trials, failure=None, model="some/model", **groups):
    experiment = Experiment.from_dict({"model": {"name_or_path": model}, **groups})
    result = assemble(experiment, ["bench"], trials, failure)
    folder = PointFolder(root, experiment.point())
    with folder.held():
        folder.save(result)
    return result

"""A whole trial of any scenario in this process, from overrides."""

import json
from functools import cache

from steadybench.analysis.assemble import assemble
from steadybench.compose.composer import Composer
from steadybench.core.errors import Unsupported
from steadybench.launchers.worker import trial
from steadybench.measure.session import Session
from support import records
from support.commands import QUICK

composer = cache(Composer)


def run(*overrides):
    """The result, with its one record as `rank` and the engine that ran it as `engine`."""
    experiment = composer().experiment([*QUICK, *map(str, overrides)])
    if experiment.refusal:
        raise Unsupported(experiment.refusal)
    session = Session(experiment, owns_process=False)
    with session.cleanup:
        rank = json.loads(json.dumps(trial(session), allow_nan=False))
    result = assemble(experiment, ["bench"], [records.trial(rank)])
    result.rank, result.engine = rank, session.kept.engine
    return result


def train(*overrides):
    """Four steps on the CPU, with no pass for memory or work unless it is asked for."""
    return run("scenario=training", "backend.device=cpu", "scenario={memory:false,efficiency:false}", *overrides)


def losses(result):
    return result.rank["training"]["losses"]


def own(factory, **kwargs):
    """The overrides that choose a factory."""
    arguments = [f"model.kwargs.{key}={value}" for key, value in kwargs.items()]
    return "model=custom", f"model.factory={factory.__module__}:{factory.__name__}", *arguments

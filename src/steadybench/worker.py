"""The process that measures. It answers jobs for one experiment until its channel closes.

A job is a function that takes the session and returns JSON data. The parent names it by its dotted path.
"""

import errno
import faulthandler
import logging
import re
import traceback
from typing import Any

from steadybench.channel import Channel
from steadybench.config.experiment import Experiment
from steadybench.config.schema import locate
from steadybench.errors import ConfigError, PointFailure, missing_package
from steadybench.result import Rank
from steadybench.session import Progress, Session
from steadybench.system import environment

_OUT_OF_MEMORY = re.compile(
    r"out of memory|can(no|')t allocate memory|not enough memory|bad_alloc|STATUS_ALLOC_FAILED", re.I
)


def trial(session: Session) -> Rank:
    """Job: one trial, start to finish."""
    session.scenario = locate(session.experiment.scenario.implementation)(session)
    record: Rank = session.scenario.run()
    return record


def surroundings(session: Session) -> dict[str, Any]:
    """Job: the environment that a trial would record now. It loads no model."""
    source = locate(session.experiment.model.implementation)(session)
    return environment.describe() | {"model_files": source.fingerprint()}


def failure_from(error: BaseException) -> PointFailure:
    """An exception as the status and message of a point."""
    if isinstance(error, PointFailure):
        return error
    if isinstance(error, ModuleNotFoundError) and error.name and "." not in error.name:
        error = missing_package("The worker's environment", error.name)
    if isinstance(error, ConfigError):
        return PointFailure(str(error), "unsupported")
    text = " ".join(str(error).split())[:600].rstrip(".")
    cause = f"{type(error).__name__}: {text}" if text else type(error).__name__
    if isinstance(error, MemoryError) or getattr(error, "errno", None) == errno.ENOMEM or _OUT_OF_MEMORY.search(text):
        return PointFailure(
            f"Out of memory ({cause}). Use a smaller batch, length or dtype, or quantize.", "out_of_memory"
        )
    return PointFailure(f"{cause}. The traceback is in the worker's log.")


class _FirstTimeOnly(logging.Filter):
    """Some libraries repeat a warning in every layer of every call, and writing it would be timed."""

    def __init__(self) -> None:
        super().__init__()
        self._seen: set[tuple[str, str]] = set()

    def filter(self, record: logging.LogRecord) -> bool:
        key = (record.name, str(record.msg))
        if key in self._seen:
            return False
        self._seen.add(key)
        return True


def serve(channel: Channel) -> None:
    faulthandler.enable()
    handler = logging.StreamHandler()
    handler.addFilter(_FirstTimeOnly())
    logging.basicConfig(handlers=[handler], format="%(levelname)s %(name)s: %(message)s")

    def report(event: Progress) -> None:
        channel.send({"progress": event})
        channel.receive()

    session = None
    try:
        opening = channel.receive()
        while True:
            request = channel.receive()
            try:
                session = session or Session(
                    Experiment.from_dict(opening["experiment"]), report, distributed=opening["distributed"]
                )
                channel.send({"answer": locate(request["job"])(session, **request["arguments"])})
            except (Exception, SystemExit) as error:
                traceback.print_exc()
                failure = failure_from(error)
                channel.send({"failure": str(failure), "status": failure.status})
    except EOFError:
        if session:
            session.cleanup.close()

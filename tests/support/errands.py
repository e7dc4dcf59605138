"""Jobs that need no library, for the tests of `Session.aside`."""

import os
import signal

from steadybench.core.errors import PointFailure


def send(session, errand, **arguments):
    try:
        return {"answer": session.aside(f"{__name__}.{errand}", **arguments), "warnings": session.warnings}
    except PointFailure as failure:
        return {"answer": str(failure), "status": failure.status}


def allocate(session, size):
    session.warn("errand", f"It held {len(b'x' * size)} bytes.")
    return os.getpid()


def crash(session):
    os.kill(os.getpid(), signal.SIGSEGV)

"""Jobs for a worker that import no ML library."""

import os
import sys
import time
from pathlib import Path

from steadybench.core.errors import PointFailure


def seem_to_hold(session, stat, mib, seconds):
    Path(stat).write_text(f"anon {mib * 2**20}\n")
    time.sleep(seconds)
    return mib


def platform(session):
    return sys.platform


def end(session, code):
    os._exit(code)


def fail(session, message):
    raise PointFailure(message)


def foreign_modules(session):
    names = {name.partition(".")[0] for name in sys.modules} - sys.stdlib_module_names
    return sorted(name for name in names if not name.startswith("_"))

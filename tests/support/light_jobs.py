"""Jobs for a worker that import nothing but the standard library."""

import os
import sys
import time
from pathlib import Path


def seem_to_hold(session, stat, mib, seconds):
    Path(stat).write_text(f"anon {mib * 2**20}\n")
    time.sleep(seconds)
    return mib


def platform(session):
    return sys.platform


def end(session, code):
    os._exit(code)

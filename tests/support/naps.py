"""Callables that sleep, for tunes: their times and faults are known, and they leave the cores free."""

import itertools
import math
import os
import time


def nap(ms=2.0, tag=0, mib=0, stall=0, fault=""):
    """`stall` is added to every fourth call."""
    if fault == "load":
        raise RuntimeError("it cannot load")
    ballast, calls, first_worker = bytearray(b"x") * (mib * 2**20), itertools.count(1), False
    if os.path.isabs(fault):  # it passes the screen, and crashes in every later worker
        first_worker = not os.path.exists(fault)
        open(fault, "w").close()

    def call():
        number = next(calls)
        if os.path.isabs(fault) and not first_worker and number > 4:
            os._exit(9)
        time.sleep((ms + stall * (number % 4 == 0)) / 1000)
        return ballast

    return call


def exact(ms):
    """A sleep overshoots, so the last millisecond is spun."""

    def call():
        end = time.perf_counter() + ms / 1000
        time.sleep((ms - 1) / 1000)
        while time.perf_counter() < end:
            pass

    return call


def bowl_ms(x, y, kind):
    """It is least, 10, at x=7, y=3 and kind=c, and has a second dip."""
    main, second = math.hypot(x - 7, (y - 3) * 1.5), 4 + math.hypot(x - 1, y - 8)
    return 10 * (1 + 0.12 * min(main, second)) * {"a": 1.3, "b": 1.15, "c": 1.0, "d": 1.5, "e": 1.08}[kind]


def bowl(x=0, y=0, kind="a"):
    return nap(bowl_ms(x, y, kind))

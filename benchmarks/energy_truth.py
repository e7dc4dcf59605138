"""The reported energy of a call ÷ the true one, on stand-in counters of known power. No real counter is read."""

import argparse
import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest
from common import machine, ratio
from support import counters, trials
from support.counters import Device

BUSY, IDLE = 200, 60  # watts
CASES = {  # the seconds between updates, and the joules after which RAPL wraps
    "RAPL": (0.001, 262143),
    "RAPL that wraps every half second": (0.001, 100),
    "NVML, updated every 0.1 s": (0.1, None),
    "NVML, updated every 0.5 s": (0.5, None),
}


def measure(period, span):
    device, words = Device(BUSY, IDLE, period), ["backend=python", *trials.own(counters.work, ms=50)]
    with ExitStack() as stack, pytest.MonkeyPatch.context() as patch:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        patch.setenv("STEADYBENCH_POWERCAP", str(folder))
        counters.CALLS.clear()
        if span:
            stack.enter_context(counters.powercap(folder, {"intel-rapl:0": ("package-0", device)}, span))
        else:
            counters.nvml(patch, {"GPU-a": device})
        result = trials.run(*words, "scenario={energy:true,memory:false}", *["backend.device_ids=0"] * (not span))
        stack.close()
    truth = BUSY * sum(end - start for start, end in counters.CALLS) / len(counters.CALLS)
    return result.value("energy.call") / truth, result.value("energy.idle_power") / IDLE


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    print(machine())
    for name, case in CASES.items():
        calls, idle = zip(*(measure(*case) for _ in range(rounds)), strict=True)
        print(f"{name}: a call, {ratio(calls, 4)}; idle power, {ratio(idle)}", flush=True)


if __name__ == "__main__":
    main()

"""The time for each point and the parent's peak memory, at 100 points and at 1,000, in plan, a real sweep and show."""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from common import machine
from support.models import save_llama

# The kernel's own figure for a child would include its workers, so the parent reports on itself.
PARENT = """
import re, sys, time
from pathlib import Path
from steadybench.cli.main import main
code = main(sys.argv[1:])
print(re.search(r"VmHWM:\\s+(\\d+)", Path("/proc/self/status").read_text())[1], time.process_time(), file=sys.stderr)
sys.exit(code)
"""


def cost(words, folder):
    """Wall seconds, the parent's own CPU seconds, and its peak in MiB."""
    start = time.perf_counter()
    done = subprocess.run(
        [sys.executable, "-c", PARENT, *words], cwd=folder, capture_output=True, text=True, check=True
    )
    peak, cpu = done.stderr.split()[-2:]
    return time.perf_counter() - start, float(cpu), int(peak) / 1024


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=int, nargs=2, default=[100, 1000])
    small, large = sizes = parser.parse_args().sizes
    costs = {}
    with tempfile.TemporaryDirectory() as scratch:
        model = save_llama(Path(scratch, "model"), num_hidden_layers=1)
        for size in sizes:
            sweep = ["-m", f"backend.model={model}", f"backend.seed=range({size})", f"output_dir=out{size}"]
            sweep += ["scenario={method:forward,iterations:5,duration:0,warmup_runs:0,memory:false}"]
            for name, words in {"plan": ["plan", *sweep], "sweep": sweep, "show": ["show", f"out{size}"]}.items():
                costs.setdefault(name, []).append(cost(words, scratch))
    print(machine())
    print(f"Each figure is at {small} points, then at {large}.")
    for name, (few, many) in costs.items():
        wall, cpu = ([1000 * few[part] / small, 1000 * many[part] / large] for part in (0, 1))
        print(
            f"{name}: {wall[0]:.1f} and {wall[1]:.1f} ms a point (ratio {wall[1] / wall[0]:.2f}); "
            f"the parent's CPU {cpu[0]:.1f} and {cpu[1]:.1f} ms a point; its peak {few[2]:.1f} and {many[2]:.1f} MiB"
        )


if __name__ == "__main__":
    main()

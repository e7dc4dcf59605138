"""What the scripts here share. Each prints ratios that were measured side by side in one run."""

import math
import sys
from pathlib import Path
from statistics import geometric_mean

from steadybench.core import stats
from steadybench.system import environment

BENCH = str(Path(sys.executable).with_name("bench"))
sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))  # for the tiny models in tests/support


def ratio(ratios, digits=3):
    """The geometric mean of independent ratios, with its 95% interval."""
    text = f"{geometric_mean(ratios):.{digits}f}"
    if len(ratios) < 2 or any(map(math.isnan, ratios)):
        return text
    low, high = stats.geometric_interval(ratios)
    return f"{text} (95% interval {low:.{digits}f} to {high:.{digits}f}, n={len(ratios)})"


def machine():
    found = environment.describe()
    versions = ", ".join(f"{name} {found['libraries'][name]}" for name in ("torch", "transformers"))
    return f"{found['cpu']['model']}, {found['cpu']['available_cores']:g} cores; Python {found['python']}, {versions}"

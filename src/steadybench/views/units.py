"""Numbers in sensible units, with no more digits than their spread supports."""

import math

from steadybench.core.result import Metric

_SCALES = {
    "s": (("s", 1.0), ("ms", 1e-3), ("µs", 1e-6)),
    "B": (("GiB", 2.0**30), ("MiB", 2.0**20), ("KiB", 2.0**10), ("B", 1.0)),
    "FLOP": (("TFLOP", 1e12), ("GFLOP", 1e9), ("MFLOP", 1e6), ("kFLOP", 1e3)),
    "FLOP/s": (("TFLOP/s", 1e12), ("GFLOP/s", 1e9), ("MFLOP/s", 1e6), ("kFLOP/s", 1e3)),
    "B/s": (("TB/s", 1e12), ("GB/s", 1e9), ("MB/s", 1e6), ("kB/s", 1e3)),  # decimal, as on a data sheet
    "share": (("%", 0.01),),
    "count": (("B", 1e9), ("M", 1e6), ("k", 1e3), ("", 1.0)),
}


def _scale(value: float, unit: str) -> tuple[str, float]:
    scales = _SCALES.get(unit, ((unit, 1.0),))
    return next((scale for scale in scales if abs(value) >= 0.9995 * scale[1]), scales[-1])


def _decimals(value: float, digits: int) -> int:
    return max(0, digits - 1 - math.floor(math.log10(abs(float(f"{value:.{digits}g}"))))) if value else 0


def quantity(value: float, unit: str, digits: int = 3) -> str:
    name, size = _scale(value, unit)
    decimals = 0 if size == 1 and unit in ("B", "count") else _decimals(value / size, digits)
    return f"{value / size:,.{decimals}f}{'' if unit in ('count', 'share') else ' '}{name}"


def span(low: float, high: float, unit: str, digits: int = 3) -> str:
    name, size = _scale(high, unit)
    decimals = _decimals((low or high) / size, digits)
    return f"{low / size:,.{decimals}f} – {high / size:,.{decimals}f} {name}"


def spread(metric: Metric) -> tuple[float, float] | None:
    """Where most samples lie: the 10th to the 90th percentile, or all of them when they are few."""
    for low, high in (("p10", "p90"), ("min", "max")):
        if low in metric:
            return metric[low], metric[high]
    return None


def digits_for(metric: Metric) -> int:
    low, high = metric.get("interval") or spread(metric) or (0, 0)
    return 2 if high - low > 0.2 * metric["value"] else 3


def duration(seconds: float) -> str:
    """A rough length of time, for an estimate."""
    if seconds < 90:
        return f"{max(1, round(seconds))} s"
    minutes = round(seconds / 60)
    return f"{minutes} min" if minutes < 90 else f"{minutes // 60} h {minutes % 60:02d} min"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"

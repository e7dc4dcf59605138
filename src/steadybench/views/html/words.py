"""The names of metrics and the text of figures, as every part of the report gives them."""

from steadybench.core.metrics import definition
from steadybench.views import quality, units
from steadybench.views.html.entries import LATENCY, Figure

_SHORT = {LATENCY: "Latency", "efficiency.mfu": "MFU", "efficiency.mbu": "MBU"}


def label_of(name: str) -> str:
    return _SHORT.get(name) or definition(name).label


def figure_text(name: str, figure: Figure) -> str:
    if name.startswith("quality."):
        return quality.figure(name, figure.value)
    digits = units.digits_for({"value": figure.value, "interval": [figure.low or 0, figure.high or 0]})
    return units.quantity(figure.value, figure.unit, digits)

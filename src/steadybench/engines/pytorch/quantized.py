"""How much of a model a quantization reached."""

from typing import Any

from steadybench.hf.models import census
from steadybench.measure.session import Session

_SMALL_SHARE = 1 / 3


def reach(session: Session, model: Any, method: str) -> dict[str, Any]:
    """Its part of `effective`, with a warning if the label would promise more than was done."""
    share, rest = census.quantized_share(model)
    if not share:
        session.warn(
            "nothing_quantized",
            f"No layer was quantized, so these are the figures of an unquantized model. {method} converts linear "
            "layers whose size suits it: check its settings, which modules are skipped, and the worker's log.",
        )
        return {}
    if share < _SMALL_SHARE:
        session.warn(
            "little_quantized",
            f"Only {share:.0%} of the weights are quantized: {method} left those in {rest} as they were, so it saves "
            "little. To save more, use a method that converts such modules.",
        )
    return {"quant_method": method, "quantized_share": round(share, 4)}

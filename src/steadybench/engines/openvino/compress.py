"""The side job that quantizes an IR's weights with NNCF."""

from pathlib import Path
from typing import Any

import nncf
import openvino as ov

from steadybench.config.openvino import OpenVinoInt4, OpenVinoQuantization
from steadybench.core.errors import Unsupported
from steadybench.engines.common.artifacts import copy_settings, quantized_already
from steadybench.engines.openvino import graph
from steadybench.measure.session import Progress, Session


def compress(session: Session, target: str, path: str) -> dict[str, Any]:
    """Job."""
    config, model = session.experiment.quantization, graph.read(Path(path))
    assert isinstance(config, OpenVinoQuantization)
    if graph.integers(graph.describe(model)):
        raise quantized_already(path)
    session.report(Progress("quantizing"))
    options: dict[str, Any] = {
        "mode": nncf.CompressWeightsMode(f"int{config.bits}_{'' if config.symmetric else 'a'}sym")
    }
    if isinstance(config, OpenVinoInt4):
        unfit = nncf.GroupSizeFallbackMode["ERROR" if config.group_size else "ADJUST"]
        options |= {"group_size": config.group_size or 128, "ratio": config.ratio}
        options["advanced_parameters"] = nncf.AdvancedCompressionParameters(group_size_fallback_mode=unfit)
    try:
        model = nncf.compress_weights(model, **options)
    except nncf.InvalidGroupSizeError as error:
        raise Unsupported(
            f"quantization.group_size={options['group_size']} does not divide the width of every layer. Remove the key."
        ) from error
    facts = graph.describe(model)
    if not graph.integers(facts):
        raise Unsupported(f"NNCF finds no weights to quantize in {path}. Use quantization=none.")
    ov.save_model(model, target, compress_to_fp16=False)
    copy_settings(path, target)
    return facts

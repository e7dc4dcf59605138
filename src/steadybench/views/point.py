"""One result as a short table. Its heading comes from `effective`, so it names what ran."""

from collections.abc import Iterator

from steadybench.analysis.rows import Figure
from steadybench.config.backend import BackendConfig
from steadybench.core.metrics import definition
from steadybench.core.result import Effective, Result
from steadybench.views import efficiency, profile, quality, units
from steadybench.views.document import Document, Line, Table
from steadybench.views.notices import of_point

_UNUSUAL_CACHES = ("static", "offloaded", "offloaded_static", "quantized")
_DECODING = {"do_sample": "sampling", "num_beams": "{} beams", "prompt_lookup_num_tokens": "prompt lookup of {}"}
_ENGINE_DETAILS = {"opset": "opset", "optimization_level": "level"}
_FLAGS = {
    "bettertransformer": "BetterTransformer",
    "tf32": "TF32",
    "deepspeed": "DeepSpeed",
    "random_weights": "random weights",
}


def model_name(result: Result) -> str:
    model = result.config["model"]
    if factory := model.get("factory"):
        return f"{factory}({', '.join(f'{key}={value!r}' for key, value in model['kwargs'].items())})"
    return str(model.get("name_or_path") or model["name"])


def _work(effective: Effective) -> Iterator[str]:
    shapes = dict(effective["input_shapes"])
    yield ", ".join(filter(None, (effective.get("task"), effective["method"])))
    yield f"batch {shapes.pop('batch_size')}"
    if "sequence_length" in shapes:
        yield f"{units.counted(shapes.pop('sequence_length'), 'token')} in"
    if padding := shapes.pop("padding", 0):
        yield f"{padding:.0%} padding"
    yield from (f"{name.replace('_', ' ')} {size}" for name, size in shapes.items())
    if "new_tokens" in effective:
        yield f"{effective['new_tokens']} out"
    if effective.get("use_cache") is False:
        yield "no cache"
    elif (cache := effective.get("cache") or "") in _UNUSUAL_CACHES:
        yield f"{cache.replace('_', ' ')} cache"
    for key, value in effective.get("decoding", {}).items():
        if key != "cache_implementation":
            yield _DECODING.get(key, key if isinstance(value, list | dict) else f"{key}={{}}").format(value)


def _engine(result: Result) -> Iterator[str]:
    """The default one goes without saying."""
    name, effective = result.config["backend"]["name"], result.effective
    details = ", ".join(f"{label} {effective.get(key)}" for key, label in _ENGINE_DETAILS.items() if key in effective)
    if name != BackendConfig.default_choice:
        yield f"{name} ({details})" if details else name


def _device(result: Result) -> str:
    effective, processor = result.effective, str(result.environment["cpu"]["model"])
    if "device" not in effective:
        return processor
    detail = effective.get("device_name")
    if effective["device"] == "cpu":
        detail = processor + (f", {units.counted(threads, 'thread')}" if (threads := effective.get("threads")) else "")
    return f"{effective['device']} ({detail})" if detail else str(effective["device"])


def _quantization(effective: Effective) -> Iterator[str]:
    name = effective.get("quantization", "quantized")
    if nodes := effective.get("quantized_nodes"):
        yield f"{name} in {', '.join(f'{count} {kind}' for kind, count in nodes.items())}"
    elif layers := effective.get("quantized_modules"):
        share = f" ({effective['quantized_share']:.0%} of the weights)" if "quantized_share" in effective else ""
        compute = effective.get("compute_dtype")
        differs = f", computed in {compute}" if compute not in (None, name, effective.get("dtype")) else ""
        yield f"{name} in {units.counted(layers, 'layer')}{share}{differs}"
    elif "quantization" in effective:
        yield str(name)


def _setup(result: Result) -> Iterator[str]:
    """An engine need not give any of these keys."""
    effective = result.effective
    yield from _engine(result)
    yield _device(result)
    if effective["world_size"] > 1:
        yield f"{effective['world_size']} ranks"
    if effective.get("dtype"):
        yield str(effective["dtype"])
    yield from _quantization(effective)
    if adapted := effective.get("adapter_modules"):
        yield f"adapters in {units.counted(adapted, 'layer')}"
    if graphs := effective.get("compiled_graphs"):
        yield units.counted(graphs, "compiled graph")
    if kernels := effective.get("kernels"):
        yield units.counted(len(kernels), "hub kernel")
    if effective.get("autocast"):
        yield f"autocast {effective['autocast']}"
    yield from (label for key, label in _FLAGS.items() if effective.get(key))
    if effective.get("attention") and not effective.get("bettertransformer"):
        yield f"{effective['attention']} attention"


def _figures(result: Result) -> Document:
    several = len(result.trials) > 1
    third = f"95% interval, {len(result.trials)} trials" if several else "Most samples"
    table, missing = Table(["Metric", "Median", third, "Samples"], "lrrr"), []
    for name, metric in result.metrics.items():
        if name.startswith(("efficiency.", "quality.")):
            continue
        label = definition(name).label
        if not (figure := Figure.of(metric)):
            on_host = result.effective.get("device", "cpu") == "cpu"
            if name != "memory.weights" and not (name == "memory.device_peak" and on_host):  # nothing to act on
                missing.append(Line(f"{label} is unavailable, because {metric['unavailable']}.", "cyan", "note"))
            continue
        median = units.quantity(figure.value, figure.unit, figure.digits)
        between = units.span(*figure.span, figure.unit, figure.digits) if figure.span else ""
        table.rows.append([label, median, between, f"{metric['count']:,}"])
    return [table, Line(), *missing]


def describe(result: Result) -> Document:
    notices = of_point(result.warnings)
    if not result.ok:
        assert result.error
        failure = Line(result.error["message"], "bold red", result.status)
        log = [Line(f"Log: {result.path.with_name('worker.log')}", "dim")] if result.path else []
        return [Line(model_name(result), "bold"), failure, *notices, *log]
    parameters = result.effective.get("parameters")
    size = f" ({units.quantity(parameters, 'count')} parameters)" if parameters else ""
    return [
        Line(model_name(result) + size, "bold"),
        Line(" · ".join(_work(result.effective))),
        Line(" · ".join(_setup(result))),
        Line(),
        *quality.describe(result),
        *_figures(result),
        *efficiency.describe(result),
        *profile.describe(result),
        *notices,
        Line(f"Result: {result.path}", "dim"),
    ]

"""One result as a short table. Its heading comes from `effective`, so it names what ran."""

from collections.abc import Iterator

from steadybench.analysis.rows import Figure
from steadybench.core.metrics import definition
from steadybench.core.result import Result
from steadybench.views import efficiency, profile, quality, units
from steadybench.views.document import Document, Line, Table
from steadybench.views.notices import of_point


def model_name(result: Result) -> str:
    model = result.config["model"]
    return str(model.get("name_or_path") or model["name"])


def _work(result: Result) -> Iterator[str]:
    effective = result.effective
    shapes = dict(effective["input_shapes"])
    yield f"{effective['task']}, {effective['method']}"
    yield f"batch {shapes.pop('batch_size')}"
    if "sequence_length" in shapes:
        yield f"{units.counted(shapes.pop('sequence_length'), 'token')} in"
    if padding := shapes.pop("padding", 0):
        yield f"{padding:.0%} padding"
    yield from (f"{name.replace('_', ' ')} {size}" for name, size in shapes.items())
    if "new_tokens" in effective:
        yield f"{effective['new_tokens']} out"


def _setup(result: Result) -> Iterator[str]:
    effective = result.effective
    if effective.get("backend") == "onnxruntime":
        yield f"ONNX Runtime (opset {effective['opset']}, level {effective['optimization_level']})"
    if effective["device"] == "cpu":
        yield f"cpu ({result.environment['cpu']['model']}, {units.counted(effective['threads'], 'thread')})"
    else:
        yield (
            f"{effective['device']} ({effective['device_name']})" if "device_name" in effective else effective["device"]
        )
    if effective["world_size"] > 1:
        yield f"{effective['world_size']} ranks"
    yield str(effective["dtype"])
    if nodes := effective.get("quantized_nodes"):
        yield f"{effective['quantization']} in {', '.join(f'{count} {name}' for name, count in nodes.items())}"
    elif effective["quantized_modules"]:
        layers = units.counted(effective["quantized_modules"], "layer")
        yield f"{effective.get('quantization', 'quantized')} in {layers}"
    if effective["adapter_modules"]:
        yield f"adapters in {units.counted(effective['adapter_modules'], 'layer')}"
    if effective["compiled_graphs"]:
        yield units.counted(effective["compiled_graphs"], "compiled graph")
    if effective.get("autocast"):
        yield f"autocast {effective['autocast']}"
    flags = {"bettertransformer": "BetterTransformer", "tf32": "TF32", "deepspeed": "DeepSpeed"}
    flags["random_weights"] = "random weights"
    yield from (label for key, label in flags.items() if effective.get(key))
    if effective["attention"] and not effective["bettertransformer"]:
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
            if not (name == "memory.device_peak" and result.effective["device"] == "cpu"):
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
    return [
        Line(f"{model_name(result)} ({units.quantity(result.effective['parameters'], 'count')} parameters)", "bold"),
        Line(" · ".join(_work(result))),
        Line(" · ".join(_setup(result))),
        Line(),
        *quality.describe(result),
        *_figures(result),
        *efficiency.describe(result),
        *profile.describe(result),
        *notices,
        Line(f"Result: {result.path}", "dim"),
    ]

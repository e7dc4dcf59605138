"""Raw samples → metrics. A metric is one entry of METRICS."""

from collections.abc import Sequence
from itertools import pairwise
from statistics import median

from steadybench.analysis import efficiency, quality
from steadybench.analysis.definition import Definition, slowest_calls
from steadybench.core import stats
from steadybench.core.result import Call, Metric, Rank, Trial


def latencies(ranks: list[Rank]) -> list[float]:
    return [call["latency"] for call in slowest_calls(ranks)]


def _token_times(ranks: list[Rank]) -> list[tuple[Call, list[float]]]:
    return [(call, call["token_times"]) for call in slowest_calls(ranks) if call.get("token_times")]


def _gaps(ranks: list[Rank]) -> list[float]:
    return [later - earlier for _, times in _token_times(ranks) for earlier, later in pairwise(times)]


def _decode_rates(ranks: list[Rank]) -> list[float]:
    timed = [(call, times) for call, times in _token_times(ranks) if times[-1] > times[0]]
    return [call["sequences"] * (len(times) - 1) / (times[-1] - times[0]) for call, times in timed]


def _token_rates(ranks: list[Rank]) -> list[float]:
    return [call["sequences"] * call["new_tokens"] / call["latency"] for call in slowest_calls(ranks)]


def _sample_rates(ranks: list[Rank]) -> list[float]:
    return [ranks[0]["batch_size"] / latency for latency in latencies(ranks)]


def _memory(name: str, label: str) -> tuple[str, Definition]:
    def samples(ranks: list[Rank]) -> Sequence[float]:
        measured = [rank["memory"].get(name, []) for rank in ranks]
        return max(measured, key=median) if all(measured) else []

    return name, Definition(label, "B", samples)


METRICS: dict[str, Definition] = {
    "forward.latency": Definition("Forward call", "s", latencies, "forward"),
    "forward.throughput": Definition("Throughput", "samples/s", _sample_rates, "forward", True),
    "generate.latency": Definition("Generate call", "s", latencies, "generate"),
    "generate.ttft": Definition("Time to first token", "s", lambda r: [t[0] for _, t in _token_times(r)], "generate"),
    "generate.itl": Definition("Time between tokens", "s", _gaps, "generate"),
    "generate.throughput": Definition("Throughput", "tokens/s", _token_rates, "generate", True),
    "decode.throughput": Definition("Decode throughput", "tokens/s", _decode_rates, "generate", True),
    "load.latency": Definition("Load", "s", lambda ranks: [max(rank["load"] for rank in ranks)]),
    "first_call.latency": Definition("First call", "s", lambda r: [max(rank["first_call"]["latency"] for rank in r)]),
    **dict(
        [
            _memory("memory.weights", "Weights"),
            _memory("memory.working", "Working memory"),
            _memory("memory.peak", "Peak process memory"),
            _memory("memory.device_peak", "Peak GPU memory"),
            _memory("memory.device_reserved", "GPU memory reserved"),
        ]
    ),
    "energy.total": Definition("Energy", "J", lambda ranks: []),
    **efficiency.METRICS,
    **quality.METRICS,
}


def definition(name: str) -> Definition:
    """A name that is not listed is a backend's one-off time."""
    label = name.removesuffix(".latency").replace("_", " ").capitalize()
    return METRICS.get(name) or Definition(label, "s", lambda ranks: [max(rank["timings"][name] for rank in ranks)])


def _why_unavailable(name: str, ranks: list[Rank]) -> str | None:
    """For a metric with no samples. None if nobody asked for it."""
    reason = next((rank["unavailable"][name] for rank in ranks if name in rank["unavailable"]), None)
    calls = ranks[0]["calls"]
    if reason or not calls or not name.startswith(("generate.", "decode.throughput")):
        return reason
    if calls[0].get("token_times"):
        return "one new token has no gap after it"
    return "this way of generating does not yield tokens one at a time"


def compute(trials: list[Trial]) -> dict[str, Metric]:
    first = trials[0]["ranks"]
    metrics: dict[str, Metric] = {}
    for name in dict.fromkeys([*METRICS, *first[0]["timings"]]):
        metric = definition(name)
        if metric.method not in (None, first[0]["method"]):
            continue
        by_trial = [samples for trial in trials if (samples := metric.samples(trial["ranks"]))]
        if by_trial:
            metrics[name] = {"unit": metric.unit, **_summary(by_trial)}
        elif reason := _why_unavailable(name, first):
            metrics[name] = {"unit": metric.unit, "value": None, "unavailable": reason}
    return metrics


def _summary(by_trial: list[Sequence[float]]) -> Metric:
    summary: Metric = stats.summarize([sample for samples in by_trial for sample in samples])
    if len(by_trial) > 1:
        # Calls in one process are not independent, so the interval is built over processes.
        medians = summary["trial_values"] = [median(samples) for samples in by_trial]
        low, high = stats.geometric_interval(medians) if min(medians) > 0 else stats.mean_interval(medians)
        summary["interval"] = [max(0, min(low, summary["value"])), max(high, summary["value"])]
    return summary

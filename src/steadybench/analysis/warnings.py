"""Reasons to doubt a point's timings. Each says what was seen and what to do."""

from collections.abc import Iterator
from statistics import median

from steadybench.core import stats
from steadybench.core.result import Notice, Rank, Trial
from steadybench.core.samples import latencies

_SHORTEST_WATCH = 0.25  # seconds; the kernel counts CPU time in hundredths


def _unsteady(ranks: list[Rank]) -> str | None:
    if ranks[0]["steady"] is not False:
        return None
    warmup = ranks[0]["warmup"]
    return (
        f"The timings were still moving after {len(warmup)} warm-up calls ({sum(warmup):.0f} s). "
        "Set scenario.warmup_runs higher, or run on a quieter machine."
    )


def _drift(ranks: list[Rank]) -> str | None:
    change = stats.drift(latencies(ranks))
    if change is None:
        return None
    seen = f"The last third of the calls took {abs(change):.0%} {'longer' if change > 0 else 'less'} than the first."
    first_step = "Check for other load, heat or a leak" if change > 0 else "Set scenario.warmup_runs higher"
    return f"{seen} {first_step}, and use scenario.trials=5 to see how far a rerun can differ."


def _outliers(ranks: list[Rank]) -> str | None:
    times = latencies(ranks)
    slow = [times[index] for index in stats.outliers(times)]
    # Among thousands of short calls a few are always interrupted. They matter once they move the mean.
    if not slow or sum(slow) - len(slow) * median(times) < 0.02 * sum(times):
        return None
    return (
        f"{len(slow)} of {len(times)} calls took far longer than the rest, up to {max(slow) / median(times):.1f} times "
        "the median. They are kept, so trust the median over the mean, and close other programs."
    )


def _busy(ranks: list[Rank]) -> str | None:
    for rank in ranks:
        use, host = rank["cpu"], rank["environment"]["host"]
        if not use or use["busy"] is None or use["wall"] < _SHORTEST_WATCH:
            continue
        ours = sum(r["cpu"]["own"] for r in ranks if r["cpu"] and r["environment"]["host"] == host) / use["wall"]
        others = (use["busy"] + (use["stolen"] or 0)) / use["wall"] - ours
        competing = others + (rank["effective"].get("threads") or 1) > use["cores"] or others > use["cores"] / 4
        if others >= 0.25 and competing:
            return (
                f"Other work took {others:.1f} of the {use['cores']} cores while this was timed, so the times may be "
                "too long. Stop it and run again."
            )
    return None


def _throttled(ranks: list[Rank]) -> str | None:
    use = ranks[0]["cpu"]
    if not use or (use["throttled"] or 0) <= 0.05 * use["wall"]:
        return None
    return (
        f"The container's CPU quota held the worker back for {use['throttled']:.1f} s. "
        "Raise the quota, or lower backend.intra_op_num_threads."
    )


def _token_count(ranks: list[Rank], asked: int | None) -> str | None:
    counts = {call["new_tokens"] for call in ranks[0]["calls"] if "new_tokens" in call}
    if counts <= {asked}:
        return None
    return (
        f"{asked} new tokens were asked for, and calls made {', '.join(map(str, sorted(counts)))}. "
        "The rates use the real counts; check the model's generation config."
    )


def _found(trial: Trial, new_tokens: int | None) -> Iterator[Notice]:
    ranks = trial["ranks"]
    for rank in ranks:
        yield from rank["warnings"]
    checks = {
        "unsteady": _unsteady(ranks),
        "timing_drift": _drift(ranks),
        "outliers": _outliers(ranks),
        "busy": _busy(ranks),
        "throttled": _throttled(ranks),
        "token_count": _token_count(ranks, new_tokens),
    }
    yield from (Notice(code=code, message=message) for code, message in checks.items() if message)


def collect(trials: list[Trial], from_config: list[Notice], new_tokens: int | None) -> list[Notice]:
    """Every warning once. Of those that several trials raise, the first trial's stands for all."""
    notices = list(from_config)
    for trial in trials:
        earlier = {notice["code"] for notice in notices if notice not in from_config}
        for notice in _found(trial, new_tokens):
            if notice not in notices and notice["code"] not in earlier:
                notices.append(notice)
    return notices

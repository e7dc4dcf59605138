"""The samples of generate calls that depend on how many tokens a step yields."""

from itertools import pairwise

from steadybench.core.result import Call, Rank
from steadybench.core.samples import slowest_calls


def waits(call: Call) -> list[float]:
    """Before each token but the first. Those of one step come together, so most of them are 0 under speculation."""
    return [later - earlier for earlier, later in pairwise(call.get("token_times", ()))]


def gaps(ranks: list[Rank]) -> list[float]:
    """One for each token but the first. Where a step may yield several, each has the mean of its call.

    The median of the waits would be 0, and that of each step's share would not move until half the tokens were slow.
    """
    found: list[float] = []
    for call in slowest_calls(ranks):
        own = waits(call)
        if "steps" not in call:
            found += own
        elif any(own):
            found += [sum(own) / len(own)] * len(own)
    return found


def step_latencies(ranks: list[Rank]) -> list[float]:
    return [wait for call in slowest_calls(ranks) if "steps" in call for wait in waits(call) if wait]


def _totals(ranks: list[Rank]) -> tuple[int, int, int]:
    """The new tokens, the steps and the proposed tokens of all speculative calls."""
    calls = [call for call in ranks[0]["calls"] if "drafted" in call]
    return sum(c["new_tokens"] for c in calls), sum(c["steps"] for c in calls), sum(c["drafted"] for c in calls)


def acceptance_rate(ranks: list[Rank]) -> list[float]:
    """Each step yields one token that is the model's own. The others were proposed."""
    tokens, steps, drafted = _totals(ranks)
    return [(tokens - steps) / drafted] if drafted else []


def tokens_per_step(ranks: list[Rank]) -> list[float]:
    tokens, steps, _ = _totals(ranks)
    return [tokens / steps] if steps else []


def why_none(name: str, call: Call) -> str | None:
    """Why calls like this one give a metric no samples. None if it is no metric of theirs."""
    if name == "speculation.acceptance_rate":
        return "no token was proposed" if "drafted" in call else None
    if not name.startswith(("generate.", "decode.throughput")):
        return None
    if "token_times" not in call:
        return "this way of generating does not yield tokens one at a time"
    return "all the new tokens came in one step" if call["new_tokens"] > 1 else "one new token has no gap after it"

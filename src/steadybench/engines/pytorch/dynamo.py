"""The private parts of torch's compiler that we touch. `tests/pytorch/test_compile.py` fails when one moves."""

import operator
import re
from collections import Counter
from contextlib import AbstractContextManager, ExitStack
from typing import Any, NamedTuple

import torch
from torch._dynamo import config, utils

_PARTS = ("frame", "backward")  # a backward pass is compiled when it first runs


class Tally(NamedTuple):
    """The compiler's counters run for the whole process, so only the difference of two readings says anything."""

    graphs: int
    seconds: float
    cache_hits: int
    limit_hits: int
    skipped_cuda_graphs: int
    breaks: Counter[str]  # by reason

    @classmethod
    def read(cls) -> "Tally":
        def group(name: str) -> Counter[str]:
            return Counter(utils.counters.get(name, {}))

        return cls(
            graphs=group("stats")["unique_graphs"],
            seconds=sum(utils.cumulative_time_spent_ns.get(f"entire_{part}_compile", 0) for part in _PARTS) / 1e9,
            cache_hits=group("inductor")["fxgraph_cache_hit"],
            limit_hits=sum(n for why, n in group("unimplemented").items() if re.search("recompile.limit", why)),
            skipped_cuda_graphs=group("inductor")["cudagraph_skips"],
            breaks=group("graph_break"),
        )

    def since(self) -> "Tally":
        return Tally(*map(operator.sub, self.read(), self))


def recompile_limit(asked: int | None, modules: int) -> AbstractContextManager[Any]:
    """Blocks share their code, and so its limit, yet each can need graphs of its own for its place in the cache."""
    settings: Any = config
    limit = asked or settings.recompile_limit * modules
    overall = max(limit, settings.accumulated_recompile_limit)
    patch: AbstractContextManager[Any] = settings.patch(recompile_limit=limit, accumulated_recompile_limit=overall)
    return patch


def restore_at_exit(cleanup: ExitStack) -> None:
    """For a process that goes on. Graphs hang on code objects, where the next model of the class would find them."""
    counters = {name: counter.copy() for name, counter in utils.counters.items()}
    before = Tally.read()

    def restore() -> None:
        if before.since().seconds:
            torch.compiler.reset()
        utils.counters.clear()
        utils.counters.update(counters)

    cleanup.callback(restore)

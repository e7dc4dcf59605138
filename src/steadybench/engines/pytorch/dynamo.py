"""What torch's compiler has done in this process."""

import re
from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass

import torch
from torch._dynamo import utils


@dataclass(frozen=True)
class Tally:
    """The compiler's counters run for the whole process, so only the difference of two readings says anything."""

    graphs: int
    seconds: float
    cache_hits: int
    limit_hits: int
    breaks: Counter[str]  # by reason

    @classmethod
    def read(cls) -> "Tally":
        def group(name: str) -> Counter[str]:
            return Counter(utils.counters.get(name, {}))

        return cls(
            graphs=group("stats")["unique_graphs"],
            seconds=utils.cumulative_time_spent_ns.get("entire_frame_compile", 0) / 1e9,
            cache_hits=group("inductor")["fxgraph_cache_hit"],
            limit_hits=sum(n for why, n in group("unimplemented").items() if re.search("recompile.limit", why)),
            breaks=group("graph_break"),
        )

    def since(self) -> "Tally":
        now = self.read()
        return Tally(
            now.graphs - self.graphs,
            now.seconds - self.seconds,
            now.cache_hits - self.cache_hits,
            now.limit_hits - self.limit_hits,
            now.breaks - self.breaks,
        )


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

"""Whether a point's weights and cache fit in this machine's memory."""

import json
import os
from collections.abc import Iterator
from typing import NamedTuple

from steadybench.config.experiment import Experiment
from steadybench.config.placement import STRATEGIES
from steadybench.launchers.interpreter import device_variables
from steadybench.studies.plan.estimates import Estimate
from steadybench.system import cgroup, gpus

# A point is tight when these would not fit beside it: activations, and the libraries of each process.
_WORKING_SHARE = 0.15
_PROCESS_BYTES = 2**29


class Fit(NamedTuple):
    verdict: str  # yes, tight, no, offloaded or unknown
    place: str = ""  # what it was held against; for unknown, the reason
    room: int = 0
    need: int = 0


class _Room(NamedTuple):
    place: str
    size: int
    need: int
    processes: int = 1

    @property
    def load(self) -> tuple[bool, float]:
        return self.need > self.size, (self.need * (1 + _WORKING_SHARE) + self.processes * _PROCESS_BYTES) / self.size


class Machine:
    """Its whole memory, and not what is free now: a plan is often made long before it runs."""

    def __init__(self) -> None:
        self._memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
        self._group_limit = cgroup.memory_limit()
        self._gpus: dict[str, list[gpus.Gpu]] = {}

    def fit(self, experiment: Experiment, estimate: Estimate) -> Fit:
        """What is unknown can only add to the need, so `no` may be certain where `yes` is not."""
        placement = experiment.backend.placement
        if isinstance(placement, dict) and len(set(placement.values())) > 1:
            return Fit("unknown", "backend.device_map places the modules one by one")
        if "max_memory" in experiment.backend.model_kwargs and placement in STRATEGIES:
            return Fit("unknown", "backend.model_kwargs.max_memory decides what is offloaded")
        need = (estimate.weights or 0) + (estimate.cache or 0)
        if estimate.device == "cuda":
            offloads = str(getattr(experiment.backend, "cache_implementation", "")).startswith("offloaded")
            cache = (estimate.cache or 0) if offloads else 0
            rooms = list(self._on_gpus(experiment, need - cache, spread=placement in STRATEGIES))
            if not rooms:
                return Fit("unknown", "this machine shows no such GPU, or not the size of its memory")
            rooms += self._on_host(experiment, cache) if cache else ()
        else:
            rooms = list(self._on_host(experiment, need))
        worst = max(rooms, key=lambda room: room.load)
        over, load = worst.load
        if over:
            return Fit("offloaded" if placement in STRATEGIES else "no", worst.place, worst.size, worst.need)
        if estimate.unknown:
            return Fit("unknown")
        return Fit("tight" if load > 1 else "yes", worst.place, worst.size, worst.need)

    def _on_host(self, experiment: Experiment, need: int) -> Iterator[_Room]:
        ranks = getattr(experiment.launcher, "nproc_per_node", 1)
        yield _Room("this machine's memory", self._memory, ranks * need, ranks)
        if self._group_limit:
            yield _Room("the cgroup's memory limit", self._group_limit, ranks * need, ranks)
        if limit := getattr(experiment.launcher, "memory_limit", None):
            yield _Room("launcher.memory_limit", limit, need)

    def _on_gpus(self, experiment: Experiment, need: int, spread: bool) -> Iterator[_Room]:
        given = {**os.environ, **experiment.launcher.env}
        env = {name: given[name] for name in ["CUDA_VISIBLE_DEVICES"] if given.get(name) is not None}
        env |= device_variables(experiment.backend, env)
        if (key := json.dumps(env)) not in self._gpus:
            self._gpus[key] = gpus.visible(env)
        first = int((experiment.backend.device or "").partition(":")[2] or 0)
        ranks = getattr(experiment.launcher, "nproc_per_node", 1)
        used = self._gpus[key] if spread else self._gpus[key][first : first + ranks]
        if len(used) < ranks or not all(gpu["memory"] for gpu in used):
            return
        if spread and len(used) > 1:
            yield _Room(f"the memory of {len(used)} GPUs", sum(gpu["memory"] or 0 for gpu in used), need, len(used))
        else:
            yield from (_Room(f"the memory of the {gpu['name']}", gpu["memory"] or 0, need) for gpu in used)

"""Runs each trial as several workers, one for each rank, and one more for the node's elastic agent."""

import math
import os
import re
import sys
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from steadybench.config.experiment import Experiment
from steadybench.config.torchrun import TorchrunConfig
from steadybench.core import redact
from steadybench.core.errors import PointFailure
from steadybench.launchers.base import Launchers, Report, Worker
from steadybench.launchers.channel import speaking
from steadybench.launchers.process import ProcessWorker
from steadybench.measure.session import Progress, Session, Stage

_AGENT = "steadybench.launchers.agent"
_LOCAL_JOBS = ("steadybench.launchers.worker.surroundings",)  # each node asks these on its own, when it needs to
_LOST_PEER = re.compile(r"(reset|closed) by (remote )?peer|Broken pipe|ncclRemoteError|DistNetworkError", re.I)
_CAUSE_SECONDS = 3  # how long a rank that has only lost a peer waits for the peer's own story
_ANNOUNCE_SECONDS = 8


def become_rank(session: Session, variables: dict[str, str], defaults: dict[str, str]) -> None:
    """Job: make a worker one of the ranks."""
    os.environ.update({**defaults, **os.environ, **variables})
    session.distributed = True


class TorchrunWorker(Worker):
    def __init__(self, launchers: Launchers, experiment: Experiment, log: Path, report: Report) -> None:
        assert isinstance(experiment.launcher, TorchrunConfig)
        self.config = experiment.launcher
        if self.config.spans_nodes and launchers.groups:
            raise PointFailure(
                "Two workers at once, as a gate needs, cannot span nodes. Run each side with bench, and judge the "
                "results with bench compare.",
                "unsupported",
            )
        self._experiment, self._report, self._groups = experiment, report, launchers.groups
        self._start = partial(ProcessWorker, launchers, experiment, log, report)
        self._numbers: dict[ProcessWorker, str] = {}  # each rank's number over all nodes, once they have met
        self._agent: ProcessWorker | None = None
        self._failed = self._told_by_agent = False
        self.ranks = [self._start()]
        self.start_method = self.ranks[0].start_method
        self._groups.add(self)

    @property
    def pids(self) -> list[int]:
        return [pid for rank in self.ranks for pid in rank.pids]

    @property
    def awaits_errand(self) -> bool:
        return any(rank.awaits_errand for rank in self.ranks)

    def ask(self, job: str, **arguments: Any) -> list[Any]:
        if job in _LOCAL_JOBS:
            return self.ranks[0].ask(job, **arguments)
        try:
            if self._agent is None:
                self._meet()
            for rank in self.ranks:
                rank.request(job, **arguments)
            return [answer for node in self._exchange(self._answers(self.ranks)) for answer in node]
        except PointFailure as failure:
            self._failed = True  # the other ranks may be stuck in a collective
            raise self._announced(failure) from None

    def _meet(self) -> None:
        config = self.config
        while len(self.ranks) < config.nproc_per_node:
            self.ranks.append(self._start())
        agent = self._agent = self._start()
        agent.log.prefix = "[agent] "
        for index, worker in ((None, agent), *enumerate(self.ranks)):
            if index != 0:
                worker.report = lambda event: None
            if worker.isolation:
                worker.isolation.keep_to(index)
        if config.spans_nodes:
            self._report(
                Progress("waiting for the other nodes", detail=f"at {config.rdzv_endpoint}", stage=Stage.WAITING)
            )
        environments = agent.ask(f"{_AGENT}.meet", pids=[rank.pid for rank in self.ranks])[0]
        interfaces = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")
        chosen = dict.fromkeys(interfaces, config.socket_ifname) if config.socket_ifname else {}
        loopback = dict.fromkeys(interfaces, "lo" if sys.platform == "linux" else "lo0") if config.on_loopback else {}
        for rank, variables in zip(self.ranks, environments, strict=True):
            self._numbers[rank] = variables["RANK"]
            rank.log.prefix = f"[rank {variables['RANK']}] "
            rank.request(f"{__name__}.become_rank", variables=variables | chosen, defaults=loopback)
        self._answers(self.ranks)
        self._require_same_point()

    def _require_same_point(self) -> None:
        settings = self._experiment.settings()
        ours = {
            key: value for key, value in settings.items() if not key.startswith(("launcher.", "backend.device_ids"))
        }
        first, *others = self._exchange(ours)
        for other in others:
            if keys := sorted(key for key in first | other if first.get(key) != other.get(key)):
                raise PointFailure(
                    f"The nodes are running different points: they differ in {', '.join(keys)}. "
                    "Run the same command on each."
                )

    def _exchange(self, value: Any) -> list[Any]:
        if not (self.config.spans_nodes and self._agent):
            return [value]
        self._agent.request(f"{_AGENT}.exchange", value=value)
        return list(self._answers([self._agent])[0])

    def _answers(self, asked: Sequence[ProcessWorker]) -> list[Any]:
        """Raises the first failure of any process, unless that only tells of a lost peer and its cause follows."""
        assert self._agent
        listening = {worker.channel: worker for worker in (*self.ranks, self._agent)}
        answers: dict[ProcessWorker, Any] = {}
        echo, cause_by = None, math.inf
        while echo or len(answers) < len(asked):
            ready = [listening[each] for each in speaking([*listening], cause_by if echo else self.ranks[0].deadline)]
            if echo and not ready:
                raise echo
            for worker in ready or self.ranks[:1]:  # with nothing to read, its step raises the timeout
                try:
                    if answer := worker.step():
                        answers[worker] = answer[0]
                except PointFailure as failure:
                    if worker is self._agent or not ready:
                        self._told_by_agent = worker is self._agent
                        raise
                    named = PointFailure(f"Rank {self._numbers[worker]}: {failure}", failure.status)
                    if not _LOST_PEER.search(str(failure)):
                        raise (failure if failure.status == "unsupported" else named) from None
                    del listening[worker.channel]
                    if not echo:
                        cause_by = time.monotonic() + _CAUSE_SECONDS
                        echo = PointFailure(
                            f"Rank {self._numbers[worker]} lost its connection to another rank. Check that the other "
                            "nodes are still running, and see the worker's log.",
                            "crashed",
                        )
        return [answers[worker] for worker in asked]

    def _announced(self, failure: PointFailure) -> PointFailure:
        """Tell the other nodes. The agent answers with the failure that came first, on whichever node."""
        agent = self._agent
        if agent and self._numbers and self.config.spans_nodes and not self._told_by_agent:
            agent.deadline = math.inf
            agent.request(f"{_AGENT}.announce", message=redact.scrub(str(failure)), status=failure.status)
            deadline = time.monotonic() + _ANNOUNCE_SECONDS
            try:
                while speaking([agent.channel], deadline):
                    agent.step()
            except PointFailure as first:
                return first
        return failure

    def close(self, gently: bool) -> None:
        self._groups.discard(self)
        gently = gently and not self._failed
        # All at once, since a rank that leaves its process group may wait for the others.
        with ThreadPoolExecutor(len(self.ranks)) as pool:
            list(pool.map(lambda rank: rank.close(gently), self.ranks))
        if self._agent:
            self._agent.close(gently)

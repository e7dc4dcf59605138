"""Keeps the processes of one trial in step."""

import os

import torch
import torch.distributed as dist

from steadybench.measure.session import Ranks, Session


class ProcessGroup(Ranks):
    """Several ranks. They talk over gloo, so keeping in step puts no work on a GPU."""

    def __init__(self, session: Session) -> None:
        dist.init_process_group("nccl" if session.device.startswith("cuda") else "gloo")
        session.cleanup.callback(dist.destroy_process_group)
        self.rank, self.world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        self._group = dist.new_group(backend="gloo")

    def start_together(self) -> None:
        dist.barrier(self._group)

    def all_agree(self, done: bool) -> bool:
        vote = torch.tensor([int(done)])
        dist.all_reduce(vote, dist.ReduceOp.MIN, self._group)
        return bool(vote)

"""Keeps the processes of one trial in step."""

import os

import torch
import torch.distributed as dist

from steadybench.measure.session import Session


class Ranks:
    """A single process: nothing to wait for and nobody to disagree with."""

    rank = 0
    world_size = 1

    def start_together(self) -> None:
        pass

    def all_agree(self, done: bool) -> bool:
        return done


class ProcessGroup(Ranks):
    """Several ranks. They talk over gloo, so keeping in step puts no work on a GPU."""

    def __init__(self, session: Session, device: torch.device) -> None:
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
        session.cleanup.callback(dist.destroy_process_group)
        self.rank, self.world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        self._group = dist.new_group(backend="gloo")

    def start_together(self) -> None:
        dist.barrier(self._group)

    def all_agree(self, done: bool) -> bool:
        vote = torch.tensor([int(done)])
        dist.all_reduce(vote, dist.ReduceOp.MIN, self._group)
        return bool(vote)


def join(session: Session, device: torch.device) -> Ranks:
    return ProcessGroup(session, device) if session.distributed else Ranks()

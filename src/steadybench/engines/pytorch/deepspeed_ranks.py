"""Connecting DeepSpeed's ranks.

On a CPU they add up their parts in /dev/shm, through an operator that DeepSpeed compiles on first use.
"""

import fcntl
import importlib
import os
import shutil
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from steadybench.core import swap
from steadybench.core.errors import PointFailure
from steadybench.measure.session import Progress, Session
from steadybench.system import shared_memory

_OPERATOR = "deepspeed_shm_comm"
_BYTES_A_RANK = 68 * 2**20


def join(session: Session, library: Any, device: torch.device) -> None:
    if device.type != "cpu":
        library.init_distributed("nccl")
        return
    size = dist.get_world_size()
    free = shutil.disk_usage(shared_memory.FOLDER).free if shared_memory.FOLDER.is_dir() else 0
    ranks: list[Any] = [None] * size
    dist.all_gather_object(ranks, (os.getpid(), free))
    pids, room = zip(*ranks, strict=True)
    one_node = int(os.environ["LOCAL_WORLD_SIZE"]) == size
    if one_node and min(room) >= size * _BYTES_A_RANK:
        _build_operator(session)
    else:
        library.ops.__compatible_ops__[_OPERATOR] = False  # DeepSpeed would use it all the same, and crash
        if one_node:
            session.warn(
                "deepspeed_without_shm",
                f"DeepSpeed needs {size * _BYTES_A_RANK // 2**20} MiB free in {shared_memory.FOLDER}, so its ranks "
                "talked over gloo, which is slower. Make that folder larger (in Docker, with --shm-size).",
            )
    # It names its files after MASTER_ADDR, and never removes them.
    with swap.items(os.environ, {"MASTER_ADDR": shared_memory.mark(pids)}):
        library.init_distributed("gloo")
    dist.barrier()  # every rank has mapped them, so they need no name any longer
    shared_memory.sweep(os.getpid())


def _build_operator(session: Session) -> None:
    session.report(Progress("building DeepSpeed's operator", detail="slow only the first time"))
    folder = Path(importlib.import_module("torch.utils.cpp_extension")._get_build_directory(_OPERATOR, verbose=False))
    with (folder / "steadybench.lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if os.fstat(lock.fileno()).st_size:  # a worker was killed here, and torch would wait on its lock for ever
            (folder / "lock").unlink(missing_ok=True)
        print("building", file=lock, flush=True)
        try:
            importlib.import_module("deepspeed.comm.torch").build_shm_op()
        except RuntimeError as error:
            raise PointFailure(
                "DeepSpeed could not build its operator for CPU ranks. It needs ninja and a C++ compiler; "
                "the compiler's words are in the worker's log."
            ) from error
        finally:
            lock.truncate(0)

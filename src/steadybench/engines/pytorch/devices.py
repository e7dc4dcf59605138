"""Choosing the device and setting the threads, before any tensor exists."""

import os

import torch

from steadybench.config.experiment import Experiment
from steadybench.core.errors import Unsupported
from steadybench.measure.session import Session
from steadybench.system import cpu


def device_name(experiment: Experiment) -> str:
    default = "cuda" if torch.cuda.is_available() else "cpu"
    return experiment.backend.device or experiment.quantization.device or default


def choose_device(session: Session) -> torch.device:
    config, name = session.experiment.backend, device_name(session.experiment)
    if name == "mps" and not torch.backends.mps.is_available():
        raise Unsupported("backend.device=mps is absent: this PyTorch sees no Apple GPU. Use backend.device=cpu.")
    if not name.startswith("cuda"):
        if config.device_ids is not None:
            if config.device is None and torch.version.cuda and not torch.cuda.is_available():
                raise Unsupported(
                    f"backend.device_ids={config.device_ids} names no GPU that is present. "
                    "Check the numbers with nvidia-smi, or use backend.device=cpu."
                )
            session.note("backend.device_ids", f"the device is {name}")
        return torch.device(name)
    if not torch.cuda.is_available():
        cause = "no CUDA GPU is visible" if torch.version.cuda else f"torch {torch.__version__} is built without CUDA"
        raise Unsupported(f"backend.device={name} is absent: {cause}. Use backend.device=cpu, or a machine with a GPU.")
    count = torch.cuda.device_count()
    index = int(os.environ["LOCAL_RANK"] if session.distributed else name.partition(":")[2] or 0)
    if config.device_ids and count != len(config.device_ids):
        raise Unsupported(
            f"backend.device_ids={config.device_ids} names {len(config.device_ids)} GPUs, and CUDA sees {count}. "
            "Check the numbers with nvidia-smi."
        )
    if index >= count:
        raise Unsupported(
            f"The device cuda:{index} is absent: {count} GPUs are visible, numbered from cuda:0. "
            "Change backend.device, or the number of ranks."
        )
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def set_threads(session: Session) -> None:
    config = session.experiment.backend
    cores = cpu.describe()["available_cores"]
    ranks = int(os.environ["LOCAL_WORLD_SIZE"]) if session.distributed else 1
    threads = config.intra_op_num_threads
    if not threads and ranks > 1 and "OMP_NUM_THREADS" not in os.environ:
        threads = max(1, int(min(torch.get_num_threads(), cores)) // ranks)  # each rank would take every core
    if threads:
        session.cleanup.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(threads)
    if config.inter_op_num_threads not in (None, torch.get_num_interop_threads()):
        try:
            torch.set_num_interop_threads(config.inter_op_num_threads)
        except RuntimeError:
            raise Unsupported(
                "backend.inter_op_num_threads can be set only once in a process. Use launcher=process."
            ) from None
    if ranks > 1 and ranks * torch.get_num_threads() > cores:
        fewer = "launcher.nproc_per_node" if ranks > cores else "backend.intra_op_num_threads"
        session.warn(
            "oversubscribed",
            f"{ranks} ranks run {ranks * torch.get_num_threads()} threads on {cores:g} available cores, so they wait "
            f"for each other. Set {fewer}={max(1, int(cores) if ranks > cores else int(cores) // ranks)}.",
        )
    elif torch.get_num_threads() > max(1, cores):
        session.warn(
            "oversubscribed",
            f"PyTorch runs {torch.get_num_threads()} threads on {cores:g} available cores, so they wait for each "
            f"other. Set backend.intra_op_num_threads={max(1, int(cores))}.",
        )

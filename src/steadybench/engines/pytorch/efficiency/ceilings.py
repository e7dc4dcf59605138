"""A machine's limits, probed once in a process of their own and then read from the cache."""

import json
import os
import time
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from steadybench.core import cache
from steadybench.engines.pytorch.efficiency import probe
from steadybench.engines.pytorch.sizes.unknown import Unknown
from steadybench.measure.session import Progress, Session
from steadybench.system import cgroup, environment

_METHOD = 2  # raise it when the probe changes
_MOST_PROBES = 5
_RETRY_SECONDS = 600
_INTERPRETER_BYTES = 2**29
_KERNEL_VARIABLES = ("ATEN_CPU_", "MKL_", "ONEDNN_", "DNNL_", "OMP_PROC_BIND", "OMP_PLACES", "KMP_AFFINITY")


def sharers(session: Session, device: torch.device) -> int:
    """How many ranks use this device. Those on one CPU share its cores, its caches and its memory."""
    return int(os.environ["LOCAL_WORLD_SIZE"]) if session.distributed and device.type == "cpu" else 1


def _key(session: Session, device: torch.device, arguments: dict[str, Any], found: dict[str, Any]) -> dict[str, Any]:
    launcher = asdict(session.experiment.launcher)
    return {
        "method": _METHOD,
        **arguments,
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
        "hardware": environment.hardware(found),
        "torch": torch.__version__,
        "placement": [launcher.get("cpu_affinity"), launcher.get("numactl") and launcher["numactl_kwargs"]],
        "variables": {name: value for name, value in os.environ.items() if name.startswith(_KERNEL_VARIABLES)},
    }


def _require_room(device: torch.device) -> None:
    """If memory ran out, the kernel would kill the largest process, which is the measured one."""
    if device.type == "cuda":
        torch.cuda.empty_cache()
    free = cgroup.free_memory()
    if free is not None and free < _INTERPRETER_BYTES + (0 if device.type == "cuda" else probe.buffer_bytes(device)):
        raise Unknown("too little memory is free for the probe of this machine's limits")


def limits(session: Session, device: torch.device, dtype: str, tf32: bool, found: dict[str, Any]) -> dict[str, Any]:
    """This rank's part of them. `found` is the environment. A probe that met a busy machine is repeated later."""
    ranks = sharers(session, device)
    threads = torch.get_num_threads() * ranks if device.type == "cpu" else 1
    arguments = {"dtype": dtype, "threads": threads, "tf32": tf32}

    def build(folder: Path) -> None:
        _require_room(device)
        session.report(Progress("probing this machine's limits"))
        answer = session.aside(f"{probe.__name__}.measure", device=str(device), **arguments)
        (folder / "limits.json").write_text(json.dumps(answer | {"measured_at": time.time()}))

    probes = []
    key = _key(session, device, arguments, found)
    for attempt in range(_MOST_PROBES):
        path = cache.entry("limits", key | {"attempt": attempt}, build) / "limits.json"
        try:
            probes.append(json.loads(path.read_text()))
        except (OSError, ValueError):
            raise Unknown(f"the stored limits in {path.parent} are damaged; delete that folder") from None
        if not probes[-1]["busy"] or time.time() - probes[-1]["measured_at"] < _RETRY_SECONDS:
            break
    best = {kind: max(each[kind] for each in probes) / ranks for kind in ("flops", "bandwidth")}
    return best | {"busy": probes[-1]["busy"]}

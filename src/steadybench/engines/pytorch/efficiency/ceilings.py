"""A machine's limits, probed once and then read from the cache."""

import time
from contextlib import suppress
from dataclasses import asdict, replace
from typing import Any

import msgspec
import torch

from steadybench.core import cache, files
from steadybench.core.result import Environment
from steadybench.engines.pytorch.efficiency import probe
from steadybench.engines.pytorch.sizes.unknown import Unknown
from steadybench.measure.session import Progress, Session
from steadybench.system import cgroup, environment

_METHOD = 3  # raise it when the probe changes
_RETRY_SECONDS = 600
_INTERPRETER_BYTES = 2**29


class _Probed(msgspec.Struct):
    flops: float
    bandwidth: float
    busy: bool
    measured_at: float = msgspec.field(default_factory=lambda: time.time())


class Machine:
    """One device, as this point uses it. `found` is the point's environment, and `sharers` the ranks on the device."""

    def __init__(self, session: Session, device: torch.device, sharers: int, found: Environment) -> None:
        self._session, self._device, self._sharers = session, device, sharers
        self._threads = torch.get_num_threads() * sharers if device.type == "cpu" else 1
        launcher = asdict(session.experiment.launcher)
        self._key = {
            "method": _METHOD,
            "threads": self._threads,
            "device": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
            "hardware": environment.hardware(found),
            "torch": torch.__version__,
            "placement": [launcher.get("cpu_affinity"), launcher.get("numactl") and launcher["numactl_kwargs"]],
            "variables": found["variables"],
        }

    def limits(self, dtypes: dict[str, float], again: bool = False) -> dict[str, Any]:
        """This rank's part of them, for arithmetic that is divided among the dtypes in these proportions."""
        probed = {dtype: self._stored(dtype, again) for dtype in dtypes}
        seconds = sum(part / probed[dtype].flops for dtype, part in dtypes.items())
        return {
            "flops": sum(dtypes.values()) / seconds / self._sharers,
            "bandwidth": max(each.bandwidth for each in probed.values()) / self._sharers,
            "busy": any(each.busy for each in probed.values()),
        }

    def _stored(self, dtype: str, again: bool) -> _Probed:
        """The best of all probes so far. One that met a busy machine is repeated later."""
        # The entry is only a place. What it holds is replaced, so it is checked here.
        path = cache.entry("limits", self._key | {"dtype": dtype}, lambda folder: None) / "limits.json"
        with files.locked(path.with_suffix(".lock")):
            old = _Probed(0, 0, busy=True, measured_at=0)
            with suppress(FileNotFoundError, msgspec.DecodeError):
                old = msgspec.json.decode(path.read_bytes(), type=_Probed)
            if not (again or (old.busy and time.time() - old.measured_at > _RETRY_SECONDS)):
                return old
            new = _Probed(**self._probe(dtype))
            new.flops, new.bandwidth = max(old.flops, new.flops), max(old.bandwidth, new.bandwidth)
            new.busy &= old.busy
            files.write_atomically(path, msgspec.json.encode(new))
            return new

    def _probe(self, dtype: str) -> Any:
        session, device = self._session, self._device
        if device.type == "cuda":
            # A GPU in exclusive mode admits no second process, and this one's time and memory have been read.
            session = replace(session, delegate=None)
            torch.cuda.empty_cache()
        elif (free := cgroup.free_memory()) is not None and free < _INTERPRETER_BYTES + probe.buffer_bytes(device):
            # If memory ran out, the kernel would kill the largest process, which is the measured one.
            raise Unknown("too little memory is free for the probe of this machine's limits")
        session.report(Progress("probing this machine's limits"))
        return session.aside(f"{probe.__name__}.measure", device=str(device), dtype=dtype, threads=self._threads)

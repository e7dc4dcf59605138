"""The most that this machine's PyTorch does in a second: operations in a matrix product, and bytes read from memory.

Whatever else runs can only slow a sample down, so the fastest of many short ones stands for the machine.
"""

import json
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from typing import Any

import torch

from steadybench.core import cache, files
from steadybench.core.result import Environment
from steadybench.engines.pytorch.base import clock_for
from steadybench.measure.clocks import Clock
from steadybench.measure.meters import Unavailable
from steadybench.measure.session import Progress, Session
from steadybench.system import cgroup, cpu, environment

Kernel = tuple[float, Callable[[], Any]]  # its operations or bytes, and the call

SECONDS = 1.5  # of sampling
_LONG_ENOUGH = 0.004  # seconds; a product this long hides the cost of starting it
_SIZES = (128, 256, 512, 1024, 2048, 4096, 8192)
_FEW_ROWS = 32
_FEWEST_ROUNDS = 3
_CACHES_IN_BUFFER = 8
_ROW = 4096
_METHOD = 3  # raise it when the probe changes
_RETRY_SECONDS = 600
_INTERPRETER_BYTES = 2**29


def cache_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).L2_cache_size)
    return cpu.cache_bytes()


def buffer_bytes(device: torch.device) -> int:
    """Far more than the caches hold. A GPU needs more again, to hide the launch of its kernel."""
    least = 2**28 if device.type == "cpu" else 2**30
    return min(max(least, _CACHES_IN_BUFFER * cache_bytes(device)), 2**32)


def _products(device: torch.device, dtype: torch.dtype, clock: Clock) -> Iterator[Kernel]:
    """With the weight laid out as `nn.Linear` has it, and the other way. Libraries can differ tenfold between them.

    A slow dtype reaches long rows, where it does best, only in products of a few rows.
    """
    product = torch.mm if dtype.is_floating_point else torch._int_mm
    for transposed, most_rows in ((True, _SIZES[-1]), (False, _SIZES[-1]), (True, _FEW_ROWS)):
        for size in _SIZES if most_rows > _FEW_ROWS else _SIZES[:5]:
            rows = min(size, most_rows)
            left, right = (torch.randn(count, size, device=device).mul_(4).to(dtype) for count in (rows, size))
            output = torch.empty_like(left, dtype=dtype if dtype.is_floating_point else torch.int32)
            call = partial(product, left, right.T if transposed else right, out=output)
            # On a busy machine even a small product can take long, so one slow sample does not end the search.
            seconds = min(clock.time(call)[0] for _ in range(3))
            if seconds > _LONG_ENOUGH / 16 or size == _SIZES[-1]:
                yield 2 * rows * size**2, call
            if seconds > _LONG_ENOUGH * 4:
                break


def _reads(device: torch.device) -> Iterator[Kernel]:
    matrix = torch.ones(buffer_bytes(device) // (4 * _ROW), _ROW, device=device)
    vector = torch.ones(1, _ROW, device=device)
    yield matrix.nbytes, matrix.sum
    yield matrix.nbytes, partial(torch.nn.functional.linear, vector, matrix)
    yield matrix.nbytes, partial(torch.dot, *matrix.view(2, -1))
    halves = matrix.view(torch.bfloat16)  # 16-bit weights have a kernel of their own, which can read faster
    yield matrix.nbytes, partial(torch.nn.functional.linear, halves[:1].clone(), halves)


def measure(session: Session, device: str, dtype: str, threads: int) -> dict[str, Any]:
    """Job: `flops` and `bandwidth` a second, and whether other processes kept the cores `busy` meanwhile."""
    where = torch.device(device)
    session.cleanup.callback(torch.set_num_threads, torch.get_num_threads())
    torch.set_num_threads(threads)
    if where.type == "cuda":
        torch.cuda.set_device(where)
        flags = torch.backends.cuda.matmul
        session.cleanup.callback(setattr, flags, "allow_tf32", flags.allow_tf32)
        flags.allow_tf32 = dtype == "tf32"
    clock = clock_for([where])
    operands = torch.float32 if dtype == "tf32" else getattr(torch, dtype)
    kernels = {"flops": list(_products(where, operands, clock)), "bandwidth": list(_reads(where))}
    best = dict.fromkeys(kernels, 0.0)
    watch, deadline, rounds = cpu.CpuWatch(), time.monotonic() + SECONDS, 0
    while rounds < _FEWEST_ROUNDS or time.monotonic() < deadline:
        rounds += 1
        for kind, candidates in kernels.items():
            rates = [amount / clock.time(call)[0] for amount, call in candidates]
            best[kind] = max(best[kind], *rates)
            # The time goes to the kernels that can still win.
            if rounds >= _FEWEST_ROUNDS:
                kernels[kind] = [k for k, rate in zip(candidates, rates, strict=True) if rate >= max(rates) / 4]
    use = watch.use()
    taken = max(0, (use["busy"] or 0) - use["own"]) + (use["stolen"] or 0) + (use["throttled"] or 0)
    spare = max(0, use["cores"] - threads)
    return best | {"busy": where.type == "cpu" and taken / use["wall"] - spare > 0.25}


@dataclass
class _Probed:
    flops: float
    bandwidth: float
    busy: bool
    measured_at: float = field(default_factory=lambda: time.time())


class Machine:
    """A device's limits, probed once and then cached. `found` is the environment, and `sharers` its ranks."""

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
            with suppress(FileNotFoundError, ValueError, TypeError, KeyError):
                kept = json.loads(path.read_bytes())
                old = _Probed(float(kept["flops"]), float(kept["bandwidth"]), kept["busy"], float(kept["measured_at"]))
            if not (again or (old.busy and time.time() - old.measured_at > _RETRY_SECONDS)):
                return old
            new = _Probed(**self._probe(dtype))
            new.flops, new.bandwidth = max(old.flops, new.flops), max(old.bandwidth, new.bandwidth)
            new.busy &= old.busy
            files.write_atomically(path, json.dumps(asdict(new)).encode())
            return new

    def _probe(self, dtype: str) -> Any:
        session, device = self._session, self._device
        if device.type == "cuda":
            # A GPU in exclusive mode admits no second process, and this one's time and memory have been read.
            session = replace(session, delegate=None)
            torch.cuda.empty_cache()
        elif (free := cgroup.free_memory()) is not None and free < _INTERPRETER_BYTES + buffer_bytes(device):
            # If memory ran out, the kernel would kill the largest process, which is the measured one.
            raise Unavailable("too little memory is free for the probe of this machine's limits")
        session.report(Progress("probing this machine's limits"))
        return session.aside(f"{__name__}.measure", device=str(device), dtype=dtype, threads=self._threads)

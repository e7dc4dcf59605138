"""The small process between the parent and each worker.

It starts the worker and then sleeps until the worker ends or its lifeline, a socket to the parent, closes. The
kernel closes that socket however the parent dies. Either way the keeper kills all that the worker started, and
then reports how the worker ended. It runs none of the model's code, so a stuck worker cannot hold it up.
"""

import ctypes
import os
import selectors
import signal
import socket
import sys
import traceback
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from steadybench.launchers import worker
from steadybench.launchers.channel import Channel
from steadybench.launchers.interpreter import BOOT
from steadybench.system import cgroup, cpu, memory

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_RESERVE = 128 * 2**20  # the most that a worker may gain between two looks at the group's memory
_FASTEST_FILLING = 16 * 2**30  # bytes a second
_SHORTEST_SLEEP = 0.005

STOPPED_FOR_MEMORY = 256  # in place of an exit code


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, ctypes.c_ulong(value), ctypes.c_ulong(0), ctypes.c_ulong(0), ctypes.c_ulong(0))


def die_with_parent() -> None:
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def keep(channel_fd: int, lifeline_fd: int) -> NoReturn:
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)  # orphans below this process become its children, in whatever session
    if sys.platform != "linux":  # Apple's frameworks, Metal among them, do not work in a forked process
        os.set_inheritable(lifeline_fd, False)
        pid = os.posix_spawn(sys.executable, [sys.executable, BOOT, f"{__name__}.work", str(channel_fd)], os.environ)
    elif (pid := os.fork()) == 0:
        os.close(lifeline_fd)
        work(channel_fd)
    os.close(channel_fd)
    lifeline = Channel(socket.socket(fileno=lifeline_fd))
    lifeline.send({"pid": pid})
    try:
        status, starved = _wait(pid, lifeline_fd), False
    except MemoryError:
        status, starved = None, True
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGKILL)
    if status is None:
        os.kill(pid, signal.SIGKILL)
        status = os.waitpid(pid, 0)[1]
    _kill_orphans()
    memory.sweep(pid)
    os.closerange(1, 3)  # or the log's reader would wait for this process's memory to be torn down
    lifeline.send({"exit": STOPPED_FOR_MEMORY if starved else os.waitstatus_to_exitcode(status)})
    os._exit(0)


def work(channel_fd: int) -> NoReturn:
    code = 1
    try:
        os.setpgid(0, 0)
        die_with_parent()
        os.set_inheritable(channel_fd, False)
        with suppress(OSError):  # when memory runs out, the kernel should take the worker and spare the sweep
            Path("/proc/self/oom_score_adj").write_text("1000")
        worker.serve(Channel(socket.socket(fileno=channel_fd)))
        code = 0
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(code)  # tearing torch down takes a second and gains nothing


def _wait(pid: int, lifeline_fd: int) -> int | None:
    """The worker's wait status, or None if the lifeline closed or this process was told to end.

    Raises MemoryError just before the kernel would kill the whole group, and the command with it.
    """
    woken, wake = os.pipe()
    os.set_blocking(wake, False)
    signal.set_wakeup_fd(wake)
    for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda *_: None)
    events = selectors.DefaultSelector()
    for descriptor in (woken, lifeline_fd):
        events.register(descriptor, selectors.EVENT_READ)
    guarded = cgroup.dies_as_a_group()
    while True:
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if ended[0] == pid:
                return ended[1]
        ready = [key.fd for key, _ in events.select(_safe_seconds() if guarded else None)]
        if lifeline_fd in ready or (ready and set(os.read(woken, 256)) != {signal.SIGCHLD}):
            return None


def _safe_seconds() -> float | None:
    """For how long memory cannot run out. The kernel gives no notice beforehand, so the keeper has to look."""
    if (free := cgroup.free_memory()) is None:
        return None
    spare = free - min(_RESERVE, (cgroup.memory_limit() or sys.maxsize) // 8)
    if spare < 0:
        raise MemoryError
    return max(_SHORTEST_SLEEP, spare / _FASTEST_FILLING)


def _kill_orphans() -> None:
    with suppress(ChildProcessError):
        while True:
            os.waitpid(-1, os.WNOHANG)  # raises once there is no child at all
            for child in [process.pid for process in cpu.processes() if process.parent == os.getpid()]:
                os.kill(child, signal.SIGKILL)
                os.waitpid(child, 0)

"""The small process between the parent and each worker.

It forks the worker and then sleeps until the worker ends or its lifeline, a socket to the parent, closes. The
kernel closes that socket however the parent dies. Either way the keeper kills all that the worker started, and
then reports how the worker ended. It runs none of the model's code, so a stuck worker cannot hold it up.
"""

import ctypes
import os
import select
import signal
import socket
import sys
import traceback
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from steadybench.launchers import worker
from steadybench.launchers.channel import Channel
from steadybench.system import processes, shared_memory

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, ctypes.c_ulong(value), ctypes.c_ulong(0), ctypes.c_ulong(0), ctypes.c_ulong(0))


def die_with_parent() -> None:
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def keep(channel_fd: int, lifeline_fd: int) -> NoReturn:
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)  # orphans below this process become its children, in whatever session
    pid = os.fork()
    if pid == 0:
        os.close(lifeline_fd)
        _work(channel_fd)
    os.close(channel_fd)
    lifeline = Channel(socket.socket(fileno=lifeline_fd))
    with suppress(EOFError):
        lifeline.send({"pid": pid})
    status = _wait(pid, lifeline_fd)
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGKILL)
    if status is None:
        os.kill(pid, signal.SIGKILL)
        status = os.waitpid(pid, 0)[1]
    _kill_orphans()
    shared_memory.sweep(pid)
    with suppress(EOFError):
        lifeline.send({"exit": os.waitstatus_to_exitcode(status)})
    os._exit(0)


def _work(channel_fd: int) -> NoReturn:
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
    """The worker's wait status, or None if the lifeline closed or this process was told to end."""
    woken, wake = os.pipe()
    os.set_blocking(wake, False)
    signal.set_wakeup_fd(wake)
    for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda *_: None)
    poll = select.poll()
    poll.register(woken, select.POLLIN)
    poll.register(lifeline_fd, select.POLLIN)
    while True:
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if ended[0] == pid:
                return ended[1]
        if lifeline_fd in dict(poll.poll()) or set(os.read(woken, 256)) != {signal.SIGCHLD}:
            return None


def _kill_orphans() -> None:
    with suppress(ChildProcessError):
        while True:
            os.waitpid(-1, os.WNOHANG)  # raises once there is no child at all
            for child in [process.pid for process in processes.running() if process.parent == os.getpid()]:
                os.kill(child, signal.SIGKILL)
                os.waitpid(child, 0)

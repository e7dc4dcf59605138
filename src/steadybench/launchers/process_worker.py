"""The parent's end of one worker process. It tells what became of one that did not answer."""

import math
import os
import signal
import socket
import subprocess
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from steadybench.config.experiment import Experiment
from steadybench.config.launcher import ProcessConfig
from steadybench.core.errors import PointFailure, timed_out
from steadybench.launchers.base import Report, Worker
from steadybench.launchers.channel import Channel, alarmed
from steadybench.launchers.forkserver import ForkServer
from steadybench.launchers.interpreter import Interpreter
from steadybench.launchers.isolation import Isolation
from steadybench.launchers.keeper import STOPPED_FOR_MEMORY
from steadybench.launchers.log import Log
from steadybench.measure.session import Progress
from steadybench.system import cgroup

_TIDY_SECONDS = 10


class ProcessWorker(Worker):
    """Forked from `server` if one is given, else spawned. Raises ServerGone if the server cannot fork."""

    def __init__(
        self,
        experiment: Experiment,
        log: Path,
        report: Report,
        interpreter: Interpreter,
        server: ForkServer | None,
        start_aside: Callable[[], "ProcessWorker"],
        measured: bool,
    ) -> None:
        self._start_aside = start_aside
        assert isinstance(experiment.launcher, ProcessConfig)
        self.config = experiment.launcher
        self.start_method = "forkserver" if server else "spawn"
        self.report = report
        self._phase = "starting"
        self.log = Log(log)
        self._oom_kills = cgroup.oom_kills()
        self.deadline = time.monotonic() + (self.config.timeout or math.inf)
        self._answered_at: float | None = None
        self._keeper: subprocess.Popen[bytes] | None = None
        self._ended = False
        self._exit_code: int | None = None
        self.pid: int | None = None
        self._aside: ProcessWorker | None = None
        (channel, far_channel), (lifeline, far_lifeline) = socket.socketpair(), socket.socketpair()
        self.channel, self._lifeline = Channel(channel), Channel(lifeline)
        descriptors, output = [far_channel.detach(), far_lifeline.detach()], self.log.pipe()
        try:
            if server:
                server.fork([*descriptors, output])
            else:
                self._keeper = interpreter.start("steadybench.launchers.keeper.keep", descriptors, output)
        except BaseException:
            channel.close()
            lifeline.close()
            raise
        finally:
            for descriptor in (*descriptors, output):
                os.close(descriptor)
        with suppress(EOFError, TimeoutError):  # the first `ask` meets the same end, and explains it
            self.pid = self._lifeline.receive(self.deadline)["pid"]
            folder = str(log.parent.absolute()) if experiment.chdir and measured else None
            self.channel.send({"experiment": experiment.asked, "measured": measured, "folder": folder})
        isolated = measured and self.config.device_isolation
        self.isolation = Isolation(experiment, self.pid) if isolated and self.pid else None

    @property
    def pids(self) -> list[int]:
        return self._aside.pids if self._aside else [self.pid] if self.pid else []

    @property
    def awaits_errand(self) -> bool:
        return self._aside is not None

    def ask(self, job: str, **arguments: Any) -> list[Any]:
        self.request(job, **arguments)
        while (answers := self.step()) is None:
            pass
        return answers

    def request(self, job: str, **arguments: Any) -> None:
        """Start a job without waiting for it."""
        if self._answered_at:  # the timeout counts its own work, and not the turns of other workers
            self.deadline += time.monotonic() - self._answered_at
        with suppress(EOFError):  # `step` meets the same end, and explains it
            self.channel.send({"job": job, "arguments": arguments})

    def step(self) -> list[Any] | None:
        """Wait for the worker's next message and deal with it. Returns as `ask` does once that is the answer."""
        try:
            message = self.channel.receive(self.deadline)
            if "progress" in message:
                if event := message["progress"] and Progress(*message["progress"]):
                    self._phase = event.phase
                    self.report(event)
                notices = self.isolation.check(event) if self.isolation else []
                with suppress(EOFError):  # it may have said why before it ended
                    self.channel.send(notices)
                return None
        except TimeoutError:
            self.close(gently=False)
            raise timed_out(self.config.timeout, self._phase) from None
        except EOFError:
            self.close(gently=True)
            raise self._death() from None
        if "aside" in message:
            self._run_aside(message["aside"])
            return None
        if "failure" in message:
            raise PointFailure(message["failure"], message["status"])
        self._answered_at = time.monotonic()
        return [message["answer"]]

    def _run_aside(self, errand: dict[str, Any]) -> None:
        """The errand has a timeout of its own, so its time does not count against this worker's."""
        started = time.monotonic()
        try:
            with self._start_aside() as other:
                self._aside, other.log.prefix = other, "[aside] "
                reply = other.ask("steadybench.launchers.worker.aside", **errand)[0]
        except PointFailure as failure:
            reply = {"failure": str(failure), "status": failure.status}
        self._aside = None
        self.deadline += time.monotonic() - started
        with suppress(EOFError):  # the next step meets the same end, and explains it
            self.channel.send(reply)

    def _death(self) -> PointFailure:
        code, step = self._exit_code, f"(last step: {self._phase})"
        if code == STOPPED_FOR_MEMORY or (code == -signal.SIGKILL and cgroup.oom_kills() > self._oom_kills):
            return PointFailure(
                f"The kernel killed the worker, or was about to, because memory ran out {step}. "
                "Use a smaller batch, length or dtype, or quantize.",
                "out_of_memory",
            )
        if code == -signal.SIGKILL:
            return PointFailure(
                f"The worker was killed by SIGKILL {step}, and the kernel reports no lack of memory. "
                "Find what sent the signal, such as a scheduler's limit, and run it again.",
                "crashed",
            )
        if code is not None and code < 0:
            name = next((known.name for known in signal.Signals if known == -code), f"signal {-code}")
            return PointFailure(
                f"The worker crashed with {name}, {signal.strsignal(-code)} {step}. Its log shows where.", "crashed"
            )
        how = "was lost" if code is None else f"exited with code {code}"
        words = f" Its last words: {self.log.tail[-1][:300]}" if self.log.tail else ""
        return PointFailure(f"The worker {how} before it had finished {step}. See its log.{words}", "crashed")

    def close(self, gently: bool) -> None:
        if self._ended:
            return
        self._ended = True
        if self.isolation:
            self.isolation.close()
        try:
            if gently:
                self.channel.close()
                self._await_exit()
            if self._exit_code is None:
                with suppress(OSError):
                    self._lifeline.socket.shutdown(socket.SHUT_WR)
                self._await_exit()
        finally:
            self.channel.close()
            self._lifeline.close()
        if self._keeper:
            with suppress(subprocess.TimeoutExpired):
                self._keeper.wait(1)
            self._keeper.kill()
            self._exit_code = self._keeper.wait() if self._exit_code is None else self._exit_code
        self.log.drain()

    def _await_exit(self) -> None:
        deadline = time.monotonic() + _TIDY_SECONDS
        with suppress(EOFError, TimeoutError), alarmed(None):
            while self._exit_code is None:
                self._exit_code = self._lifeline.receive(deadline).get("exit")

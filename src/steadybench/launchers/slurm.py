"""Starts jobs through submitit, on Slurm or its local stand-in, and watches them until they end.

submitit's own watching is not used. It needs Slurm's accounting, takes a suspended job for ended, and a preempted one
for alive.
"""

import io
import json
import os
import signal
import subprocess
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import redirect_stderr
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from steadybench.core import redact, swap
from steadybench.core.errors import ConfigError, SteadybenchError
from steadybench.core.files import write_atomically

Failure = tuple[str, str]  # a point's status, and its message

# The states that a job never leaves. In any other it may still run.
_ENDS = {
    "TIMEOUT": ("timeout", "Raise hydra.launcher.timeout_min."),
    "DEADLINE": ("timeout", "Give it a later deadline."),
    "OUT_OF_MEMORY": ("out_of_memory", "Raise hydra.launcher.mem_gb."),
    **dict.fromkeys(
        ("CANCELLED", "PREEMPTED", "NODE_FAIL", "BOOT_FAIL"),
        ("crashed", "To measure what is missing, run the same command with resume=true."),
    ),
    **dict.fromkeys(
        ("COMPLETED", "FAILED", "UNKNOWN"),
        ("crashed", "Check hydra.launcher.setup, and that the job can see this Python and the output folder."),
    ),
}
_USUAL_REASONS = ("None", "Resources", "Priority", "BeginTime", "JobArrayTaskLimit")  # for a job to be pending
_USUAL_STATES = ("RUNNING", "CONFIGURING", "COMPLETING", "PENDING")
_SHARED_KEYS = (
    *("name", "timeout_min", "mem_gb", "nodes", "cpus_per_task", "gpus_per_node", "tasks_per_node"),
    "stderr_to_stdout",
)
_ARRAY_SIZE = 1000  # Slurm's default MaxArraySize allows no more
_FILE_DELAY = 60  # seconds that a shared file system may take to show another node's file
_GPUS = "CUDA_VISIBLE_DEVICES"


class Queue(NamedTuple):
    local: bool
    keys: Callable[[int, Path], dict[str, Any]]  # `hydra.launcher` for a point's position and the jobs' folder


class _Disturbed(BaseException):
    """Slurm has paused or signalled the worker, so neither its samples nor its death are a result."""


def _is_running() -> bool:
    """Slurm's SIGTERM may be only the start of a grace time. A job that left then would not be requeued."""
    import submitit

    own = submitit.JobEnvironment()
    words = ["squeue", f"--jobs={own.job_id}", "--noheader", "--format=%T"]
    return own.name() == "slurm" and subprocess.run(words, capture_output=True).stdout.strip() == b"RUNNING"


@dataclass
class Job:
    """Runs on the node. submitit pickles it into a file, so it must hold no secret."""

    work: Callable[[], None]
    report: Path
    variables: Mapping[str, str | None]  # None removes one
    _working: bool = False

    def __call__(self) -> None:
        from submitit import JobEnvironment
        from submitit.core.utils import UncompletedJobError

        for number in (signal.SIGCONT, signal.SIGTERM, signal.Signals[f"SIG{JobEnvironment.USR_SIG}"]):
            signal.signal(number, partial(self._signalled, signal.getsignal(number)))
        failure = None
        try:
            with swap.items(os.environ, self.variables):
                while not self._undisturbed():
                    print("Slurm disturbed the measurement, so the trial begins again.")
        except UncompletedJobError:
            failure = "timeout", f"The job was stopped at the warning of its time limit. {_ENDS['TIMEOUT'][1]}"
        except Exception as error:
            failure = "error", redact.scrub(f"The job failed: {type(error).__name__}: {error}")
        write_atomically(self.report, json.dumps(failure).encode())

    def _undisturbed(self) -> bool:
        try:
            self._working = True
            self.work()
        except _Disturbed:
            return False
        finally:
            self._working = False
        return True

    def _signalled(self, submitits_handler: Any, number: int, frame: object) -> None:
        """Slurm sends a SIGCONT with each other signal, and it must not cut the handling of that one short."""
        working, self._working = self._working, False
        submitits_handler(number, frame)  # at the warning of the time limit, it requeues the job or raises
        if number == signal.SIGTERM and not _is_running():
            os._exit(128 + number)  # with no report, the job's state says what happened
        if working:
            raise _Disturbed

    def checkpoint(self) -> Any:
        """submitit requeues only what has this, up to `hydra.launcher.max_num_timeout` times."""
        from submitit.helpers import DelayedSubmission

        return DelayedSubmission(self)


def _local_gpus(count: int | None) -> str | None:
    """The local executor would hide every GPU, or show the machine's first `count` in place of the user's."""
    chosen = os.environ.get(_GPUS)
    if count is None:
        return chosen
    return ",".join(map(str, range(count)) if chosen is None else chosen.split(",")[:count])


class Jobs:
    """The jobs of one command, each known by its point's position."""

    def __init__(self, queue: Queue, folder: Path, tell: Callable[[str], None]) -> None:
        self._queue = queue
        self._folder = folder
        self._tell = tell
        self._told: set[str] = set()
        self._alive: dict[int, Any] = {}
        self._report_due: dict[int, float] = {}
        # These would filter what squeue lists and what scancel ends.
        self._env = {name: value for name, value in os.environ.items() if not name.startswith(("SQUEUE_", "SCANCEL_"))}

    def submit(self, work: Mapping[int, Callable[[], None]], secrets: Mapping[str, str]) -> None:
        """Points with the same keys form an array. `secrets` are variables for the jobs' environment."""
        alike = defaultdict(list)
        for position in work:
            alike[json.dumps(self._queue.keys(position, self._folder))].append(position)
        arrays = [(json.loads(keys), positions) for keys, positions in alike.items()]
        try:
            for executor, keys, positions in [(self._executor(keys), keys, positions) for keys, positions in arrays]:
                variables = {_GPUS: _local_gpus(keys["gpus_per_node"])} if self._queue.local else {}
                for start in range(0, len(positions), _ARRAY_SIZE):
                    part = positions[start : start + _ARRAY_SIZE]
                    jobs = [Job(work[position], self._report(position), variables) for position in part]
                    # submitit prints what its error says too.
                    with swap.items(os.environ, secrets), redirect_stderr(io.StringIO()):
                        self._alive.update(zip(part, executor.submit_array(jobs), strict=True))
        except (RuntimeError, OSError) as error:
            raise SteadybenchError(
                f"The jobs could not be submitted: {str(error).rstrip('.')}. Run this where sbatch works and check the "
                "hydra.launcher keys, or try hydra/launcher=submitit_local."
            ) from None

    def _executor(self, keys: dict[str, Any]) -> Any:
        import submitit

        kind = "local" if self._queue.local else "slurm"
        named = {key if key in _SHARED_KEYS else f"{kind}_{key}": value for key, value in keys.items()}
        folder, retries = named.pop(f"{kind}_submitit_folder"), named.pop(f"{kind}_max_num_timeout", 0)
        executor = submitit.AutoExecutor(folder, kind, **{f"{kind}_max_num_timeout": retries})
        try:
            executor.update_parameters(**named)
        except (AssertionError, NameError, TypeError, ValueError) as error:
            raise ConfigError(f"submitit refused a key under hydra.launcher: {error}") from None
        for key in ("mem_gb", "cpus_per_task"):
            if self._queue.local and keys[key]:
                self._tell_once(f"note: hydra.launcher.{key} does not apply: submitit_local reserves nothing.")
        if clusters := keys.get("additional_parameters", {}).get("clusters"):
            self._env["SLURM_CLUSTERS"] = clusters
        return executor

    def _report(self, position: int) -> Path:
        return self._folder / f"{position}.done"

    def endings(self, waiting: Callable[[str], None]) -> Iterator[tuple[int, Failure | None]]:
        """Each job as it ends, with its failure unless it has stored a result. `waiting` hears of the others."""
        pause = 0.2
        while self._alive:
            states = self._states()
            waiting(", ".join(f"{count} {state.lower()}" for state, count in Counter(states.values()).items()))
            for position, state in states.items():
                if state not in _ENDS or self._report_is_late(position, state):
                    continue
                job = self._alive.pop(position)
                if self._report(position).exists():
                    yield position, json.loads(self._report(position).read_bytes())
                else:
                    status, advice = _ENDS[state]
                    log = f" Its log is {job.paths.stderr}." if job.paths.stderr.exists() else ""
                    yield position, (status, f"Job {job.job_id} ended as {state} without a result. {advice}{log}")
            time.sleep(pause if self._alive else 0)
            pause = min(1.0 if self._queue.local else 10.0, pause * 1.5)

    def _report_is_late(self, position: int, state: str) -> bool:
        if state != "COMPLETED" or self._report(position).exists():
            return False
        return self._report_due.setdefault(position, time.monotonic() + _FILE_DELAY) > time.monotonic()

    def _states(self) -> dict[int, str]:
        if self._queue.local:
            return {position: "FAILED" if job.done() else "RUNNING" for position, job in self._alive.items()}
        words = [
            "squeue",
            f"--user={os.getuid()}",
            "--all",
            "--states=all",
            "--array",
            "--noheader",
            "--format=%i|%T|%r",
        ]
        asked = subprocess.run(words, env=self._env, capture_output=True, text=True, errors="replace")
        if asked.returncode:
            self._tell_once(f"squeue failed, and is tried again until it answers: {asked.stderr.strip()}")
            return {}
        listed = {name: rest for name, *rest in (line.split("|", 2) for line in asked.stdout.splitlines())}
        states = {}
        for position, job in self._alive.items():
            state, reason = listed.get(job.job_id) or (self._last_state(position), "None")
            if state == "PENDING" and reason not in _USUAL_REASONS:
                self._tell_once(f"Slurm keeps jobs pending ({reason}).", f" The first is {job.job_id}.")
            elif state not in _ENDS and state not in _USUAL_STATES:
                self._tell_once(f"Job {job.job_id} is {state}, and is awaited.")
            states[position] = state
        return states

    def _last_state(self, position: int) -> str:
        """Of a job that squeue has forgotten. Slurm's accounting may still know, if it is on."""
        state: str = "COMPLETED" if self._report(position).exists() else self._alive[position].state.split()[0]
        return state if state in _ENDS else "UNKNOWN"

    def _tell_once(self, message: str, detail: str = "") -> None:
        if message not in self._told:
            self._told.add(message)
            self._tell(message + detail)

    def cancel(self) -> None:
        """Those that have not ended."""
        if self._queue.local:
            for job in self._alive.values():
                job.cancel()
        elif arrays := {job.job_id.partition("_")[0] for job in self._alive.values()}:
            subprocess.run(["scancel", "--quiet", *arrays], env=self._env)

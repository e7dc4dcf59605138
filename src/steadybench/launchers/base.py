"""What the bench needs of a launcher."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any, Self

from steadybench.config.experiment import Experiment
from steadybench.config.schema import locate
from steadybench.launchers.checkout import Checkouts
from steadybench.launchers.checkout import Report as Report
from steadybench.launchers.forkserver import ForkServers, end_head_start


class Worker(ABC):
    """The live process, or processes, of one trial. Leaving its `with` block ends them.

    A launcher's `implementation` names a subclass, which takes the `Launchers` and the arguments of their `start`.
    """

    start_method: str

    @property
    def pids(self) -> list[int]:
        """The processes that work for it just now. Their children do too."""
        return []

    @property
    def awaits_errand(self) -> bool:
        """Whether it waits for another process, which exports its model or probes the machine."""
        return False

    @abstractmethod
    def ask(self, job: str, **arguments: Any) -> list[Any]:
        """Run a job (see steadybench.launchers.worker) and return each rank's answer. Raises PointFailure."""

    @abstractmethod
    def close(self, gently: bool) -> None:
        """End the worker. Gently means that it is idle and may tidy up first."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        self.close(gently=kind is None)


class Launchers:
    """Starts each experiment with the launcher that it names. It lives for a whole command, whose workers share it."""

    def __init__(self, many: bool) -> None:
        self.many = many  # whether the command needs more than one worker
        self.servers = ForkServers()
        self.checkouts = Checkouts()
        self.groups: set[Worker] = set()  # the live workers that are made of ranks

    def start(self, experiment: Experiment, log: Path, report: Report = lambda event: None) -> Worker:
        """Raises PointFailure."""
        worker: Worker = locate(experiment.launcher.implementation)(self, experiment, log, report)
        end_head_start()
        return worker

    def close(self) -> None:
        self.servers.close()

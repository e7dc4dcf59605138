"""What the bench needs of a launcher."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

from steadybench.config.experiment import Experiment
from steadybench.config.schema import locate
from steadybench.measure.session import Progress

Report = Callable[[Progress], None]


class Worker(ABC):
    """The live process, or processes, of one trial. Leaving its `with` block ends them."""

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


class Launcher(ABC):
    """Lives for a whole command, so it can keep what many workers share."""

    def __init__(self, many: bool) -> None:
        self.many = many  # whether the command needs more than one worker

    @abstractmethod
    def start(self, experiment: Experiment, log: Path, report: Report) -> Worker:
        """Raises PointFailure."""

    def close(self) -> None:  # noqa: B027
        pass


class Launchers:
    """Starts each experiment with the launcher that it names."""

    def __init__(self, many: bool) -> None:
        self._many = many
        self._open: dict[str, Launcher] = {}

    def start(self, experiment: Experiment, log: Path, report: Report = lambda event: None) -> Worker:
        path = experiment.launcher.implementation
        if path not in self._open:
            self._open[path] = locate(path)(self._many)
        return self._open[path].start(experiment, log, report)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self.close()

    def close(self) -> None:
        for launcher in self._open.values():
            launcher.close()

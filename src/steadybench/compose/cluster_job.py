"""What a cluster's node is told, and what it does: the ordinary runner on one point, into the same store.

The plug-in pickles and logs what it is given, so it gets only the point's number. Secrets reach the job through its
environment.
"""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from omegaconf import DictConfig

from steadybench.config.experiment import Experiment
from steadybench.core import redact, store
from steadybench.studies.bench.bench import Bench, Observer
from steadybench.studies.points import Point, plan
from steadybench.studies.sweep import Runner

_SECRETS = "STEADYBENCH_SECRETS"


class Orders:
    """A file for each job, with placeholders for the secrets."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._placeholders: dict[str, str] = {}

    def write(self, position: int, point: Point) -> None:
        text = json.dumps(point.experiment.asked)
        for secret in redact.secrets_in(point.experiment.asked):
            placeholder = self._placeholders.setdefault(secret, f"<secret {len(self._placeholders)}>")
            escaped = json.dumps(secret)[1:-1]
            text = text.replace(f'"{escaped}"', f'"{placeholder}"').replace(f":{escaped}@", f":{placeholder}@")
        path = self._folder / f"{position}.json"
        with store.writing(path):
            path.write_text(json.dumps({"config": text, "command": point.command}))

    def variables(self) -> dict[str, str]:
        """What the jobs' environment must hold."""
        return {_SECRETS: json.dumps({placeholder: secret for secret, placeholder in self._placeholders.items()})}


@dataclass
class Job:
    """Runs on the node."""

    folder: Path

    def __call__(self, config: DictConfig) -> None:
        """Leaves word of how it ended, because Hydra would swallow an exception and end the job as if all were well."""
        failure = None
        try:
            self._measure(json.loads((self.folder / f"{config.point}.json").read_text()))
        except Exception as error:
            if type(error).__name__ == "UncompletedJobError":  # submitit's warning that the time is nearly up
                failure = "timeout", "The job reached its time limit. Raise hydra.launcher.timeout_min."
            else:
                failure = "error", redact.scrub(f"The job failed: {type(error).__name__}: {error}")
        (self.folder / f"{config.point}.done").write_text(json.dumps(failure))

    def _measure(self, order: dict[str, Any]) -> None:
        text = order["config"]
        for placeholder, secret in json.loads(os.environ.pop(_SECRETS, "{}")).items():
            text = text.replace(placeholder, json.dumps(secret)[1:-1])
        checked = plan([Point(Experiment.from_dict(json.loads(text)), order["command"])])
        with Bench(Observer(), many=checked.trials > 1) as bench:
            Runner(checked, bench).run()

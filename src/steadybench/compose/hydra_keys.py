"""What the keys under `hydra` mean here, where points are not Hydra's jobs."""

import os
from collections.abc import Sequence
from typing import Any, cast

from hydra._internal.config_loader_impl import get_overrides_dirname
from hydra.core.override_parser.types import Override
from omegaconf import DictConfig, OmegaConf

from steadybench.compose.spelling import is_path_key
from steadybench.config import optimum_benchmark
from steadybench.config.experiment import GROUPS
from steadybench.core import redact
from steadybench.core.errors import ConfigError

_HYDRAS_OWN_FOLDER = "/${now:%Y-%m-%d}/${now:%H-%M-%S}"
_NOT_IN_FOLDER_NAMES = ("resume", "output_dir")  # or the command that resumes a sweep would not find its points


class HydraKeys:
    """Building one moves into `job` the keys that an override may still change."""

    def __init__(self, hydra: DictConfig, job: dict[str, Any], subdir_is_set: bool) -> None:
        self.raw = cast(dict[str, Any], OmegaConf.to_container(hydra))
        for key in ("sweeper", "launcher"):
            if not isinstance(self.raw[key], dict):
                raise ConfigError(f"hydra.{key} holds options. To choose one, use hydra/{key}=CHOICE.")
        self.launcher_ignored = optimum_benchmark.ignores_launcher(self.raw["runtime"]["choices"].get("hydra/launcher"))
        self._subdir = self.raw["sweep"]["subdir"] if subdir_is_set else None
        variables = dict(self.raw["job"]["env_set"])
        self._unused = dict(optimum_benchmark.adopt_variables(job, variables))
        if variables and isinstance(job.get("launcher"), dict) and isinstance(job["launcher"].get("env") or {}, dict):
            job["launcher"]["env"] = variables | (job["launcher"].get("env") or {})
        if self.raw["job"]["chdir"]:
            job["chdir"] = self.raw["job"]["chdir"]

    def adopt_folders(self, data: dict[str, Any], sweeping: bool) -> None:
        folder = self.raw["sweep" if sweeping else "run"]["dir"]
        if not data.get("output_dir") and folder not in (
            f"outputs{_HYDRAS_OWN_FOLDER}",
            f"multirun{_HYDRAS_OWN_FOLDER}",
        ):
            data["output_dir"] = folder
        if sweeping and not data.get("subdir"):
            data["subdir"] = self._subdir

    def of_job(self, data: dict[str, Any], overrides: Sequence[Override], number: int) -> dict[str, Any]:
        """What Hydra would tell a job about itself. A secret is left out, since these become folder names."""
        style = self.raw["job"]["config"]["override_dirname"]
        own = [o for o in overrides if not o.is_hydra_override()]
        own = [o for o in own if redact.scrub_override(str(o.input_line)) == o.input_line]
        left_out = [*style["exclude_keys"], *_NOT_IN_FOLDER_NAMES]
        return {
            "job.num": number,
            "job.id": str(number),
            "job.override_dirname": get_overrides_dirname(own, left_out, style["item_sep"], style["kv_sep"]),
            "overrides.task": [o.input_line for o in own],
            "runtime.output_dir": "${output_dir}" if data.get("output_dir") else "runs/${name}",
        }

    def notes(self, sweeping: bool) -> list[str]:
        raw, logged = self.raw, "each point's log is its worker.log"
        logging = [group for group in ("hydra/job_logging", "hydra/hydra_logging") if self._chosen(group)]
        unused = {
            "hydra.sweeper.params": raw["sweeper"].get("params") and not sweeping and "this is not a sweep; add -m",
            "hydra/launcher": self.launcher_ignored,
            "hydra.callbacks": raw["callbacks"] and "points are not Hydra jobs",
            "hydra.output_subdir": raw["output_subdir"] not in (".hydra", None) and "each result holds its config",
            "hydra.verbose": raw["verbose"] and logged,
            " or ".join(logging): logging and logged,
            **self._unused,
        }
        return [f"{key} does not apply: {reason}." for key, reason in unused.items() if reason]

    def _chosen(self, group: str) -> bool:
        return bool(self.raw["runtime"]["choices"].get(group) != "default")


def anchor_paths(data: dict[str, Any]) -> None:
    """Under `chdir` the worker starts elsewhere, so each path to read from is made absolute."""

    def visit(section: Any) -> None:
        for key, value in section.items() if isinstance(section, dict) else ():
            if isinstance(value, str) and is_path_key(str(key)) and os.path.exists(value):
                section[key] = os.path.abspath(value)
            visit(value)

    for group in GROUPS:
        visit(data.get(group))

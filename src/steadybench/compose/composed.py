"""What Hydra made of the files and the groups' choices, and what its own keys mean where points are not its jobs."""

import warnings
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, cast

from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.types import Override
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from steadybench.compose.overrides import dotted_keys
from steadybench.compose.search import Search
from steadybench.compose.source import read_yaml
from steadybench.compose.yaml_file import place_of
from steadybench.config import optimum_benchmark
from steadybench.core import redact
from steadybench.core.errors import ConfigError

_HYDRAS_OWN_FOLDERS = [top + "/${now:%Y-%m-%d}/${now:%H-%M-%S}" for top in ("outputs", "multirun")]
_LOGGING = ("hydra/job_logging", "hydra/hydra_logging")
_NOT_IN_FOLDER_NAMES = ("resume", "output_dir")  # or the command that resumes a sweep would not find its points


class Composed:
    """What all points with the same choices share: `job` before any value is overridden, and the keys under `hydra`."""

    def __init__(self, search: Search, choices: Sequence[str], resolver_cache: dict[str, Any]) -> None:
        self._search = search
        self._resolver_cache = resolver_cache
        self._typed = {line.partition("=")[0].lstrip("+~") for line in choices}
        with search.explained(), warnings.catch_warnings(action="ignore"):  # Hydra warns of a missing `_self_`
            try:
                config = search.loader.load_configuration(search.primary, list(choices), RunMode.MULTIRUN)
            except KeyError as error:
                raise ConfigError(f"hydra.job.env_copy names {error}, which is not set. Set it or remove it.") from None
            self._merged = search.loader.merged
            self._node: DictConfig = config.hydra
            self._node.job.config_name = search.name
            self.job = cast(dict[str, Any], OmegaConf.to_container(config))
        self.hydra: dict[str, Any] = self.job.pop("hydra")
        for key in ("sweeper", "launcher"):
            if not isinstance(self.hydra[key], dict):
                raise ConfigError(f"hydra.{key} holds options. To choose one, use hydra/{key}=CHOICE.")
        self._chosen: dict[str, str] = self.hydra["runtime"]["choices"]
        self.launcher_ignored = optimum_benchmark.ignores_launcher(self._chosen.get("hydra/launcher"))
        # These move into `job`, where an override may still change them.
        job, variables = self.job, dict(self.hydra["job"]["env_set"])
        self._unused = dict(optimum_benchmark.adopt_variables(job, variables))
        if variables and isinstance(job.get("launcher"), dict) and isinstance(job["launcher"].get("env") or {}, dict):
            job["launcher"]["env"] = variables | (job["launcher"].get("env") or {})
        if self.hydra["job"]["chdir"]:
            job["chdir"] = self.hydra["job"]["chdir"]
        if search.in_peer_style:
            job[optimum_benchmark.MARK] = True

    @cached_property
    def origins(self) -> dict[str, tuple[Path, str]]:
        """Each dotted key that a file sets: the last such file, and the key as it is written there."""
        origins: dict[str, tuple[Path, str]] = {}
        for entry in self._merged:
            if path := self._search.file_of(str(entry.config_path)):
                package = f"{entry.package}." if entry.package else ""
                origins |= {package + key: (path, key) for key in dotted_keys(read_yaml(path))}
        return origins

    def place_of(self, key: str) -> str | None:
        return place_of(*self.origins[key]) if key in self.origins else None

    def adopt_folders(self, data: dict[str, Any], sweeping: bool) -> None:
        folder = self.hydra["sweep" if sweeping else "run"]["dir"]
        if not data.get("output_dir") and folder not in _HYDRAS_OWN_FOLDERS:
            data["output_dir"] = folder
        # Hydra's default numbers the points, which a resumed sweep cannot rely on.
        if sweeping and not data.get("subdir") and "hydra.sweep.subdir" in self._typed | self.origins.keys():
            data["subdir"] = self.hydra["sweep"]["subdir"]

    def notes(self, sweeping: bool) -> list[str]:
        raw, logged = self.hydra, "each point's log is its worker.log"
        logging = [group for group in _LOGGING if self._chosen.get(group) != "default"]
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

    def _of_job(self, data: dict[str, Any], overrides: Sequence[Override], number: int) -> dict[str, Any]:
        """What Hydra would tell a job about itself. A secret is left out, since these become folder names."""
        style = self.hydra["job"]["config"]["override_dirname"]
        own = [(str(o.input_line), o.key_or_group) for o in overrides if not o.is_hydra_override()]
        own = [(line, key) for line, key in own if redact.scrub_override(line) == line]
        named = sorted(line for line, key in own if key not in (*style["exclude_keys"], *_NOT_IN_FOLDER_NAMES))
        return {
            "job.num": number,
            "job.id": str(number),
            "job.override_dirname": style["item_sep"].join(named).replace("=", style["kv_sep"]),
            "overrides.task": [line for line, _ in own],
            "runtime.output_dir": "${output_dir}" if data.get("output_dir") else "runs/${name}",
        }

    @cached_property
    def _root(self) -> DictConfig:
        """Copying Hydra's own keys takes longer than the rest of a point, so all points share one copy."""
        return OmegaConf.create({"hydra": self._node})

    def resolved(self, data: dict[str, Any], overrides: Sequence[Override], number: int) -> dict[str, Any]:
        """A point's data with `${…}` filled in. `${now:…}` gives one time for the whole command."""
        if "${" not in repr(data) and "???" not in repr(data):
            return data
        with self._search.explained(), warnings.catch_warnings(action="ignore"):
            root, outer = self._root, HydraConfig.instance().cfg  # the caller may be a Hydra application itself
            try:
                HydraConfig.instance().cfg = root  # type: ignore[assignment]
                OmegaConf.get_cache(root).update(self._resolver_cache)
                for key, value in self._of_job(data, overrides, number).items():
                    OmegaConf.update(root.hydra, key, value, merge=False)
                root.update(data)
                values = {key: _plain(root[key]) for key in data}
                self._resolver_cache.update(OmegaConf.get_cache(root))
                return values
            finally:
                HydraConfig.instance().cfg = outer
                for added in set(root.keys()) - {"hydra"}:
                    del root[added]


def _plain(node: Any) -> Any:
    return OmegaConf.to_container(node, resolve=True, throw_on_missing=True) if OmegaConf.is_config(node) else node

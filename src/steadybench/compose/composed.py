"""What Hydra made of the files and the groups' choices, before any value is overridden."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from steadybench.compose.explain import explained
from steadybench.compose.overrides import dotted_keys
from steadybench.compose.search import Search
from steadybench.compose.source import read_yaml
from steadybench.compose.yaml_file import place_of
from steadybench.core.errors import ConfigError


class Composed:
    def __init__(self, search: Search, choices: Sequence[str], resolver_cache: dict[str, Any]) -> None:
        self._search = search
        self._resolver_cache = resolver_cache
        with self._explained():
            try:
                config = search.loader.load_configuration(search.primary, list(choices), RunMode.MULTIRUN)
            except KeyError as error:
                raise ConfigError(f"hydra.job.env_copy names {error}, which is not set. Set it or remove it.") from None
            self._merged = search.loader.merged
            self.hydra: DictConfig = config.hydra
            self.hydra.job.config_name = search.name
            keys = [str(key) for key in config if key != "hydra"]
            self.job: Any = OmegaConf.to_container(OmegaConf.masked_copy(config, keys))

    @contextmanager
    def _explained(self) -> Iterator[None]:
        # Hydra warns of a missing `_self_`.
        with explained(self._search.options, self._search.file_of), warnings.catch_warnings(action="ignore"):
            yield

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

    @cached_property
    def _root(self) -> DictConfig:
        """Copying Hydra's own keys takes longer than the rest of a point, so all points share one copy."""
        return OmegaConf.create({"hydra": self.hydra})

    def resolved(self, data: dict[str, Any], of_job: Mapping[str, Any]) -> dict[str, Any]:
        """With `${…}` filled in. `${now:…}` gives one time for the whole command.

        `of_job` holds the keys under `hydra` that differ from point to point.
        """
        if "${" not in repr(data) and "???" not in repr(data):
            return data
        root, outer = self._root, HydraConfig.instance().cfg  # the caller may be a Hydra application itself
        try:
            HydraConfig.instance().cfg = root  # type: ignore[assignment]
            OmegaConf.get_cache(root).update(self._resolver_cache)
            with self._explained():
                for key, value in of_job.items():
                    OmegaConf.update(root.hydra, key, value, merge=False)
                for key, value in data.items():
                    root[key] = value
                nodes = {key: root[key] for key in data}
                values = {
                    key: OmegaConf.to_container(node, resolve=True, throw_on_missing=True)
                    if OmegaConf.is_config(node)
                    else node
                    for key, node in nodes.items()
                }
            self._resolver_cache.update(OmegaConf.get_cache(root))
            return values
        finally:
            HydraConfig.instance().cfg = outer
            for added in set(root.keys()) - {"hydra"}:
                del root[added]

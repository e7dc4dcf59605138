"""The one way to read a user's YAML: as plain data, and as a source of configs for Hydra."""

import copy
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.plugins.config_source import ConfigResult
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from steadybench.compose import overrides
from steadybench.compose.explain import explained
from steadybench.compose.layout import for_hydra
from steadybench.compose.spelling import as_meant
from steadybench.compose.yaml_file import data_of, place_of, root_of, text_of
from steadybench.core import redact
from steadybench.core.errors import ConfigError

SCHEME = "steadybench"


def without_suffix(name: str) -> str:
    return re.sub(r"\.(ya?ml|json)$", "", name, flags=re.I)


def read_yaml(path: Path) -> dict[str, Any]:
    """A file's map of keys, with `${…}` left as it is. Raises ConfigError with the file, the line and the cause."""
    path = Path(os.path.expanduser(path))
    data = data_of(path, as_meant(root_of(path, text_of(path)), path.parent))
    redact.remember(data)
    return data


def overridden(data: dict[str, Any], lines: Sequence[str]) -> dict[str, Any]:
    """A copy of plain data with `key=value` overrides applied. A sweep is refused."""
    parser, changed = OverridesParser.create(), copy.deepcopy(data)
    for line in lines:
        override = overrides.parse(parser, line)
        if override.is_sweep_override():
            raise ConfigError(
                f"{redact.scrub_override(line)} gives several values. Write a list as [a,b], and text with a comma "
                "in quotes."
            )
        overrides.apply(changed, override)
    return changed


def search_path_of(path: Path) -> list[str]:
    hydra = read_yaml(path).get("hydra")
    places = hydra.get("searchpath") or [] if isinstance(hydra, dict) else []
    if not (isinstance(places, list) and all(isinstance(place, str) for place in places)):
        raise ConfigError(f"{place_of(path, 'hydra.searchpath')}: hydra.searchpath must be a list of folders.")
    with explained():
        return [str(place) for place in OmegaConf.create(places)]


class YamlSource(FileConfigSource):
    """Takes `.yml` as well as `.yaml`."""

    searched_for: Path | None = None  # the file whose `hydra.searchpath` is on the search path already

    @staticmethod
    def scheme() -> str:
        return SCHEME

    def find(self, config_path: str) -> Path | None:
        stem = without_suffix(config_path)
        names = [config_path] if stem != config_path else []
        paths = (
            Path(self.path, name) for name in (*names, *(f"{stem}.{end}" for end in ("yaml", "yml", "YAML", "YML")))
        )
        return next((path for path in paths if os.path.isfile(path)), None)

    def is_config(self, config_path: str) -> bool:
        return self.find(config_path) is not None

    def list(self, config_path: str, results_filter: Any) -> list[str]:
        return sorted({without_suffix(name) for name in super().list(config_path, results_filter)})

    def load_config(self, config_path: str) -> ConfigResult:
        path = self.find(config_path)
        assert path is not None
        data = for_hydra(path, read_yaml(path), in_model_group=config_path.startswith("model/"))
        if path == self.searched_for:
            del data["hydra"]["searchpath"]
        try:
            config = OmegaConf.create(data)
        except (OmegaConfBaseException, RecursionError) as error:
            key = str(getattr(error, "full_key", "")).partition("[")[0]
            cause = str(error).splitlines()[0] if key else "a key is not text, or ${…} is nested too deeply"
            raise ConfigError(f"{place_of(path, key) or path}: this cannot be read: {cause}.") from None
        package = re.match(r"(?:\s*+#.*+)*?\s*#\s*@package +(\S+)", text_of(path)[:512])
        header = {"package": package[1] if package else None}
        return ConfigResult(config=config, path=self.full_path(), provider=self.provider, header=header)

"""The one way to read a user's YAML: as plain data, and as a source of configs for Hydra."""

import json
import os
import re
from pathlib import Path
from typing import Any

from hydra.plugins.config_source import ConfigResult
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from steadybench.compose.internals import FileConfigSource
from steadybench.compose.spelling import as_meant
from steadybench.compose.yaml_file import data_of, place_of, root_of, text_of
from steadybench.config.experiment import GROUPS, flatten
from steadybench.core import redact
from steadybench.core.errors import ConfigError

SCHEME = "steadybench"
_HYDRA_HEADINGS = ("run", "sweep", "sweeper", "params", "launcher", "job", "env_set", "env_copy", "config", "callbacks")


def without_suffix(name: str) -> str:
    return re.sub(r"\.(ya?ml|json)$", "", name, flags=re.I)


def read_yaml(path: Path) -> dict[str, Any]:
    """A file's map of keys, with `${…}` left as it is. Raises ConfigError with the file, the line and the cause."""
    path = Path(os.path.expanduser(path))
    data = data_of(path, as_meant(root_of(path, text_of(path)), path.parent))
    redact.remember(data)
    return data


def _lift_model_config(data: dict[str, Any], in_model_group: bool) -> None:
    """A nanotron block may be pasted with its heading. Its keys move up here, so that an override still wins."""
    if isinstance(data.get("model_config"), dict) and not in_model_group and isinstance(data.get("model", {}), dict):
        data.setdefault("model", {})["model_config"] = data.pop("model_config")
    for holder in (data, data.get("model")):
        if isinstance(holder, dict) and isinstance(holder.get("model_config"), dict):
            holder |= holder.pop("model_config")


def _drop_empty_headings(section: dict[str, Any], headings: tuple[str, ...]) -> None:
    """A heading with nothing under it must not wipe out what other files have put there."""
    for key in section.keys() & headings:
        if section[key] is None:
            del section[key]
        elif isinstance(section[key], dict) and key not in GROUPS:
            _drop_empty_headings(section[key], _HYDRA_HEADINGS)


def _tidy_hydra(hydra: dict[str, Any]) -> None:
    if str(hydra.get("mode")).upper() in ("RUN", "MULTIRUN"):
        hydra["mode"] = hydra["mode"].upper()
    sweeper = hydra.get("sweeper")
    if isinstance(sweeper, dict) and isinstance(sweeper.get("params"), dict):  # each is the text of an override
        flat = flatten(sweeper["params"]).items()
        sweeper["params"] = {key: value if isinstance(value, str) else json.dumps(value) for key, value in flat}


def _is_default(entry: Any) -> bool:
    if not isinstance(entry, dict) or len(entry) != 1:
        return isinstance(entry, str)
    ((group, choice),) = entry.items()
    return isinstance(group, str) and isinstance(choice, str | list | None)


def _for_hydra(path: Path, in_model_group: bool) -> dict[str, Any]:
    """What Hydra would fail on without naming the line is refused here."""
    data = read_yaml(path)
    _drop_empty_headings(data, (*GROUPS, "defaults", "hydra"))
    defaults = data.get("defaults", [])
    if not isinstance(defaults, list) or not all(map(_is_default, defaults)):
        raise ConfigError(
            f"{place_of(path, 'defaults')}: 'defaults' must be a list, with '- NAME' or '- GROUP: CHOICE' on each line."
        )
    for key in (*GROUPS, "hydra"):
        if isinstance(data.get(key), list) or (key == "hydra" and not isinstance(data.get(key, {}), dict)):
            raise ConfigError(f"{place_of(path, key)}: {key} must hold 'key: value' lines, with no dash before them.")
    _lift_model_config(data, in_model_group)
    _tidy_hydra(data.get("hydra", {}))
    return data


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
        data = _for_hydra(path, in_model_group=config_path.startswith("model/"))
        if path == self.searched_for:
            del data["hydra"]["searchpath"]
        try:
            config = OmegaConf.create(data)
        except (OmegaConfBaseException, RecursionError) as error:
            key = "" if isinstance(error, RecursionError) else str(error.full_key).partition("[")[0]
            cause = str(error).splitlines()[0] if key else "a key is not text, or ${…} is nested too deeply"
            raise ConfigError(f"{place_of(path, key) or path}: this cannot be read: {cause}.") from None
        package = re.match(r"(?:\s*+#.*+)*?\s*#\s*@package +(\S+)", text_of(path)[:512])
        header = {"package": package[1] if package else None}
        return ConfigResult(config=config, path=self.full_path(), provider=self.provider, header=header)

"""Reads users' YAML for Hydra: `.yml` as well as `.yaml`, a byte-order mark, and errors that name the line."""

import codecs
import io
import os
import re
from pathlib import Path
from typing import Any

import yaml
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra.plugins.config_source import ConfigResult
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from steadybench import redact
from steadybench.config.experiment import GROUPS
from steadybench.errors import ConfigError

SCHEME = "steadybench"


def without_suffix(name: str) -> str:
    return re.sub(r"\.ya?ml$", "", name, flags=re.I)


def _text(path: Path) -> str:
    try:
        data = path.read_bytes()
        text = data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except OSError as error:
        raise ConfigError(f"{path} cannot be read: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise ConfigError(f"{path}, line {line}: this is not UTF-8 text. Save the file as UTF-8.") from None
    # Text pasted from a web page has no-break spaces where YAML needs plain ones: in the indent and after a key.
    return re.sub(r"^[- \xa0]*(?:[\w./ ]+:[ \xa0]+)?", lambda match: match[0].replace("\xa0", " "), text, flags=re.M)


def _parse(path: Path, text: str) -> DictConfig:
    try:
        config = OmegaConf.load(io.StringIO(text))
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        tabs = " Indent with spaces, not tabs." if "\\t" in str(error.problem) else ""
        raise ConfigError(f"{path}{line}: this is not valid YAML: {error.problem}.{tabs}") from None
    except (yaml.YAMLError, OmegaConfBaseException, OSError, RecursionError) as error:
        raise ConfigError(f"{path} is not a valid config: {str(error).splitlines()[0]}") from None
    if not isinstance(config, DictConfig):
        raise ConfigError(f"{path} must hold a map of keys, such as 'backend:', and not a list.")
    for group, value in config.items_ex(resolve=False):
        if group in GROUPS and value is None:  # a heading with nothing under it must not wipe out the group's choice
            del config[group]
    return config


class YamlSource(FileConfigSource):
    @staticmethod
    def scheme() -> str:
        return SCHEME

    def _find(self, config_path: str) -> Path | None:
        stem = without_suffix(config_path)
        names = [config_path] if stem != config_path else []
        paths = (
            Path(self.path, name) for name in (*names, *(f"{stem}.{end}" for end in ("yaml", "yml", "YAML", "YML")))
        )
        return next((path for path in paths if os.path.isfile(path)), None)

    def is_config(self, config_path: str) -> bool:
        return self._find(config_path) is not None

    def list(self, config_path: str, results_filter: Any) -> list[str]:
        return sorted({without_suffix(name) for name in super().list(config_path, results_filter)})

    def place_of(self, config_path: str, key: str) -> str | None:
        """Where a config sets a dotted key, if it does."""
        path = self._find(config_path)
        assert path is not None
        node, line = yaml.compose(_text(path), yaml.SafeLoader), 0
        for part in key.split("."):
            entries = node.value if isinstance(node, yaml.MappingNode) else []
            found = next((entry for entry in entries if entry[0].value == part), None)
            if found is None:
                return None
            line, node = found[0].start_mark.line + 1, found[1]
        return f"{path}, line {line}"

    def load_config(self, config_path: str) -> ConfigResult:
        path = self._find(config_path)
        assert path is not None
        text = _text(path)
        config = _parse(path, text)
        redact.remember(OmegaConf.to_container(config))
        header = self._get_header_dict(text[:512])
        return ConfigResult(config=config, path=self.full_path(), provider=self.provider, header=header)

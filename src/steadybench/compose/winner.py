"""One point as a config file that runs it from any folder."""

import copy
from typing import Any

import yaml

from steadybench.compose.composer import anchor_paths
from steadybench.config.experiment import Experiment
from steadybench.core import redact


def _literal(data: Any) -> Any:
    """A secret becomes a value that has to be given, and no text is filled in a second time."""
    if isinstance(data, dict):
        return {key: _literal(value) for key, value in data.items()}
    if isinstance(data, list):
        return list(map(_literal, data))
    return ("???" if redact.MASK in data else data.replace("${", "\\${")) if isinstance(data, str) else data


def _changed(given: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    changed = {key: value for key, value in given.items() if key not in defaults or value != defaults[key]}
    inner = {key for key, value in changed.items() if isinstance(value, dict) and isinstance(defaults.get(key), dict)}
    return {key: _changed(value, defaults[key]) if key in inner else value for key, value in changed.items()}


def config_file(experiment: Experiment) -> str:
    data: dict[str, Any] = {"chdir": True} if experiment.chdir else {}
    for name, group in experiment.groups.items():
        data[name] = {"_target_": group._target_} | _changed(copy.deepcopy(experiment.asked[name]), group.defaults())
        anchor_paths(data[name])
    text: str = yaml.safe_dump(_literal(redact.redacted(data)), sort_keys=False, allow_unicode=True)
    return text

"""A config's name and overrides → an experiment."""

import copy
import os
from collections.abc import Sequence
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override

from steadybench.compose import overrides
from steadybench.compose.composed import Composed
from steadybench.compose.search import Search
from steadybench.compose.spelling import is_path_key
from steadybench.compose.yaml_file import placed
from steadybench.config.experiment import GROUPS, Experiment


class Composer:
    """Hydra takes a tenth of a second to compose, so it is asked once for each set of choices, not for each point."""

    def __init__(self, config_name: str | None = None, config_dirs: Sequence[str] = ()) -> None:
        self.flags = [f"--config-dir={folder}" for folder in config_dirs]
        self.flags += [f"--config-name={config_name}"] if config_name else []
        self.search = Search(config_name, config_dirs)
        self._named = config_name is not None
        self.parse = lru_cache(maxsize=1024)(partial(overrides.parse, OverridesParser.create(self.search.loader)))
        self._is_group = cache(self.search.loader.repository.group_exists)
        self._base = lru_cache(maxsize=64)(partial(Composed, self.search, resolver_cache={}))

    def is_choice(self, override: Override) -> bool:
        """Whether Hydra has to see this override: it picks a group's choice or configures Hydra itself."""
        key = override.key_or_group
        picks = self._is_group(key) and (override.is_sweep_override() or not isinstance(override.value(), dict))
        return override.is_hydra_override() or picks

    def base(self, lines: Sequence[str]) -> Composed:
        return self._base(tuple(str(o.input_line) for o in map(self.parse, lines) if self.is_choice(o)))

    def _overridden(self, lines: Sequence[str]) -> set[str]:
        return {key for o in map(self.parse, lines) if not self.is_choice(o) for key in overrides.keys_set_by(o)}

    def given(self, lines: Sequence[str]) -> set[str]:
        """The dotted keys that have their value from a file or an override, and not from a dataclass."""
        return self._overridden(lines) | self.base(lines).origins.keys()

    def job(self, lines: Sequence[str], sweeping: bool = False, number: int = 0) -> dict[str, Any]:
        """The point's config as plain data, not yet checked. `number` is its position in a sweep."""
        composed = self.base(lines)
        data: dict[str, Any] = copy.deepcopy(composed.job)
        parsed = [self.parse(line) for line in lines]
        for override in parsed:
            if not self.is_choice(override):
                overrides.apply(data, override)
        if not data.get("name"):
            data["name"] = self.search.name if self._named else "sweep" if sweeping else _model_name(data)
        composed.adopt_folders(data, sweeping)
        data = composed.resolved(data, parsed, number)
        data["name"] = data["name"] or _model_name(data)
        given = self.given(lines)
        for group in GROUPS:
            # With a class of the user's own choosing, the defaults of the class that it replaces must go.
            if _get(data, group, "_target_") and f"{group}._target_" in given:
                data[group] = {key: item for key, item in data[group].items() if f"{group}.{key}" in given}
            if data.get("chdir"):
                _anchor_paths(data.get(group))
        return data

    def experiment(self, lines: Sequence[str], sweeping: bool = False, number: int = 0) -> Experiment:
        composed = self.base(lines)
        with placed(lambda key: None if key in self._overridden(lines) else composed.place_of(key)):
            return Experiment.from_dict(self.job(lines, sweeping, number))


def _anchor_paths(section: Any) -> None:
    """Under `chdir` the worker starts elsewhere, so each path to read from is made absolute."""
    for key, value in section.items() if isinstance(section, dict) else ():
        if isinstance(value, str) and is_path_key(str(key)) and os.path.exists(value):
            section[key] = os.path.abspath(value)
        _anchor_paths(value)


def _model_name(data: dict[str, Any]) -> str | None:
    """None until its `${…}` is filled in."""
    model = str(_get(data, "backend", "model") or _get(data, "model", "name_or_path") or _get(data, "model", "name"))
    return None if "${" in model else Path(model).name


def _get(data: dict[str, Any], group: str, key: str) -> Any:
    return data[group].get(key) if isinstance(data.get(group), dict) else None

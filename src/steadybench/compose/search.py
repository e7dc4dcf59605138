"""Where configs are looked up, and which one Hydra starts from."""

import os
import posixpath
from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import cache
from pathlib import Path

from hydra.core.config_store import ConfigStore
from hydra.core.default_element import ConfigDefault, GroupDefault
from hydra.core.utils import JobRuntime, setup_globals
from omegaconf import OmegaConf

from steadybench.compose.explain import explained
from steadybench.compose.internals import MOST_CONFIGS, Loader, register
from steadybench.compose.source import SCHEME, YamlSource, read_yaml, without_suffix
from steadybench.compose.yaml_file import place_of
from steadybench.config import optimum_benchmark
from steadybench.config.experiment import DEFAULT_CONFIG, GROUPS, Experiment, packaged_configs
from steadybench.core.errors import ConfigError

_ROOT = "_root_"


@cache
def _register() -> None:
    register(YamlSource)
    setup_globals()
    JobRuntime().set("name", "bench")
    store = ConfigStore.instance()
    # As plain maps: the dataclasses check the values, by one set of rules for files, overrides and Python alike.
    for group, base in GROUPS.items():
        for choice in base.choices():
            store.store(group=group, name=choice.name, node=choice.defaults())
    root = {name: value for name, value in Experiment.defaults().items() if name not in GROUPS}
    store.store(name=_ROOT, node=root)
    for path, node in optimum_benchmark.HYDRA_CHOICES.items():
        store.store(group=posixpath.dirname(path), name=posixpath.basename(path), node=node)


def _loader(folders: Sequence[str], later: Sequence[str] = ()) -> Loader:
    """The user's files come first, so one that is named like a packaged config wins over it."""
    places = [*folders, *filter(os.path.isdir, ["configs"]), str(packaged_configs()), *later]
    paths = (os.path.expanduser(place.removeprefix("file://")) for place in places)
    return Loader([path if "://" in path else f"{SCHEME}://{os.path.abspath(path)}" for path in paths])


def _search_path_of(path: Path) -> list[str]:
    hydra = read_yaml(path).get("hydra")
    places = hydra.get("searchpath") or [] if isinstance(hydra, dict) else []
    if not (isinstance(places, list) and all(isinstance(place, str) for place in places)):
        raise ConfigError(f"{place_of(path, 'hydra.searchpath')}: hydra.searchpath must be a list of folders.")
    with explained():
        return [str(place) for place in OmegaConf.create(places)]


def _folders(config_name: str, config_dirs: Sequence[str]) -> list[str]:
    """Those of --config-dir, after the config's own if it is given by its path."""
    folders = [os.path.expanduser(folder) for folder in config_dirs]
    for folder in folders:
        if not os.path.isdir(folder):
            advice = "For a file, use --config-name." if os.path.isfile(folder) else "Check its path."
            raise ConfigError(f"--config-dir={folder} is not a folder. {advice}")
    parent, name = os.path.split(os.path.expanduser(config_name))
    if not parent and not os.path.isfile(name):
        return folders
    places = [os.path.join(folder, parent) for folder in (*folders, ".", "configs")]
    home = next((place for place in places if YamlSource("steadybench", place).is_config(name)), None)
    if home is None:
        if os.path.exists(os.path.join(parent, name)):
            raise ConfigError(f"{config_name} is not a config. Give a file whose name ends in .yaml, .yml or .json.")
        raise ConfigError(f"The config file {config_name} does not exist. Check its path.")
    return [home, *folders]


class Search:
    """A file need not list the root or every group: `primary` adds the default of whatever it leaves out."""

    def __init__(self, config_name: str | None, config_dirs: Sequence[str]) -> None:
        _register()
        folders = _folders(config_name or "", config_dirs)
        name = os.path.basename(config_name or DEFAULT_CONFIG)
        self.name = without_suffix(name)
        self.loader = _loader(folders)
        if (file := self.file_of(name)) and (later := _search_path_of(file)):
            self.loader = _loader(folders, later)
            for source in self._sources():
                source.searched_for = file
        with self.explained():
            listed = self._listed_by(name)
        schema = self.file_of(optimum_benchmark.SCHEMA)
        self.in_peer_style = optimum_benchmark.SCHEMA in listed and bool(schema and schema.parent == packaged_configs())
        self.primary = self._completed(name, {path.partition("/")[0] for path in listed})

    def explained(self) -> AbstractContextManager[None]:
        return explained(self.options, self.file_of)

    def options(self, group: str) -> list[str]:
        return [name for name in self.loader.get_group_options(group) if group or name[0] != "_"]

    def _sources(self) -> list[YamlSource]:
        return [source for source in self.loader.get_sources() if isinstance(source, YamlSource)]

    def file_of(self, name: str) -> Path | None:
        return next(filter(None, (source.find(name) for source in self._sources())), None)

    def _listed_by(self, name: str) -> set[str]:
        """Each config and `group/choice` that a config draws in. One that is absent may yet be overridden."""
        listed: set[str] = set()
        waiting = [name]
        while waiting and len(listed) <= MOST_CONFIGS:
            parent = waiting.pop()
            loaded = self.loader.repository.load_config(parent)
            for entry in (loaded.defaults_list or []) if loaded else []:
                if isinstance(entry, GroupDefault) and not entry.is_override():
                    path = f"{entry.group}/{entry.value}"
                elif isinstance(entry, ConfigDefault) and not entry.is_self():
                    path = without_suffix(str(entry.path))
                else:
                    continue
                path = posixpath.normpath(posixpath.join(posixpath.dirname(parent), path)).lstrip("/")
                if path not in listed:
                    listed.add(path)
                    waiting.append(path)
        return listed

    def _completed(self, name: str, listed: set[str]) -> str:
        defaults: list[str | dict[str, str]] = [] if _ROOT in listed else [_ROOT]
        defaults += [{group: base.default_choice} for group, base in GROUPS.items() if group not in listed]
        if not defaults:
            return name
        ConfigStore.instance().store(name=f"_completed_{self.name}_", node={"defaults": [*defaults, name, "_self_"]})
        return f"_completed_{self.name}_"

"""A config's name and overrides → an experiment."""

import copy
import os
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

from hydra import version
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.hydra import Hydra
from hydra._internal.sources_registry import SourcesRegistry
from hydra._internal.utils import create_config_search_path
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.core.utils import setup_globals
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from steadybench.compose import overrides
from steadybench.compose.explain import explained
from steadybench.compose.source import SCHEME, YamlSource, without_suffix
from steadybench.config.experiment import GROUPS, Experiment
from steadybench.config.packaged import DEFAULT_CONFIG, packaged_configs
from steadybench.errors import ConfigError

_COMPLETED = "_completed_"


@cache
def _register() -> None:
    if version.getbase() is version._UNSPECIFIED_:
        version.setbase("1.3")
    setup_globals()
    SourcesRegistry.instance().register(YamlSource)
    store = ConfigStore.instance()
    # As plain maps: the dataclasses check the values, by one set of rules for files, overrides and Python alike.
    for group, base in GROUPS.items():
        for choice in base.choices():
            store.store(group=group, name=choice.name, node=choice.defaults())
    # `backend`, `scenario` and `launcher` are not chosen here: files list them beside `benchmark`, and Hydra
    # refuses a group that appears twice.
    root = {name: value for name, value in Experiment.defaults().items() if name not in GROUPS}
    store.store(
        name="benchmark", node={"defaults": ["_self_", {"model": "pretrained"}, {"quantization": "none"}], **root}
    )


@dataclass
class Composed:
    """What Hydra made of the files and the groups' choices, before any value is overridden."""

    config: DictConfig
    job: dict[str, Any]


class Composer:
    """Hydra takes a tenth of a second to compose, so it is asked once for each set of choices, not for each point."""

    def __init__(self, config_name: str | None = None, config_dirs: Sequence[str] = ()) -> None:
        _register()
        self.flags = [f"--config-dir={folder}" for folder in config_dirs]
        self.flags += [f"--config-name={config_name}"] if config_name else []
        folders = [os.path.expanduser(folder) for folder in config_dirs]
        for folder in folders:
            if not os.path.isdir(folder):
                raise ConfigError(f"--config-dir={folder} is not a folder. Give the folder that holds your configs.")
        name = os.path.expanduser(config_name or DEFAULT_CONFIG)
        if os.path.dirname(name) or os.path.isfile(name):
            places = [os.path.join(folder, os.path.dirname(name)) for folder in (*folders, ".", "configs")]
            name = os.path.basename(name)
            home = next((place for place in places if YamlSource("steadybench", place).is_config(name)), None)
            if home is None:
                raise ConfigError(f"The config file {config_name} does not exist. Check its path.")
            folders = [home, *folders]
        self.name = without_suffix(name)
        self._named = config_name is not None
        search_path = create_config_search_path(None)
        # The user's files come first, so one that is named like a packaged config wins over it.
        for folder in reversed([*folders, *filter(os.path.isdir, ["configs"]), str(packaged_configs())]):
            search_path.prepend("steadybench", f"{SCHEME}://{os.path.abspath(folder)}")
        self.loader = ConfigLoaderImpl(search_path)
        self.hydra = Hydra("bench", self.loader)
        self._parser = OverridesParser.create(self.loader)
        self._resolver_cache: dict[str, Any] = {}
        self.parse = lru_cache(maxsize=1024)(self._parse)
        self._is_group = cache(self.loader.repository.group_exists)
        self._composed = lru_cache(maxsize=64)(self._compose)
        with explained(self._options):
            self.primary = self._with_missing_groups(name)

    def _parse(self, line: str) -> Override:
        return overrides.parse(self._parser, line)

    def _options(self, group: str) -> list[str]:
        return [name for name in self.loader.get_group_options(group) if group or name[0] != "_"]

    def _with_missing_groups(self, name: str) -> str:
        """A file need not list the schema or every group: it gets the default of whatever it leaves out."""
        if name == DEFAULT_CONFIG:
            return name
        loaded = self.loader.repository.load_config(name)
        listed: set[str] = set()
        if loaded is None or loaded.defaults_list:
            try:
                with warnings.catch_warnings(action="ignore"):
                    found = self.loader.compute_defaults_list(name, [], RunMode.MULTIRUN).defaults
                listed = {str(entry.config_path).partition("/")[0] for entry in found}
            except Exception as error:
                if "No match in the defaults list" not in str(error):  # it overrides a group that it never listed
                    raise
        wanted = {"backend": "pytorch", "scenario": "inference", "launcher": "process"}
        defaults: list[Any] = [] if listed & {"benchmark", "model", "quantization"} else ["benchmark"]
        if not defaults and "benchmark" not in listed:
            wanted |= {"model": "pretrained", "quantization": "none"}
        defaults += [{group: choice} for group, choice in wanted.items() if group not in listed]
        if not defaults:
            return name
        ConfigStore.instance().store(name=f"{_COMPLETED}{self.name}", node={"defaults": [*defaults, name, "_self_"]})
        return f"{_COMPLETED}{self.name}"

    def is_choice(self, override: Override) -> bool:
        """Whether Hydra has to see this override: it picks a group's choice or configures Hydra itself."""
        key = override.key_or_group
        picks = self._is_group(key) and (override.is_sweep_override() or not isinstance(override.value(), dict))
        return override.is_hydra_override() or picks

    def _compose(self, choices: tuple[str, ...]) -> Composed:
        with explained(self._options), warnings.catch_warnings(action="ignore"):  # of a missing `_self_`
            try:
                config = self.loader.load_configuration(self.primary, list(choices), RunMode.MULTIRUN)
            except KeyError as error:
                raise ConfigError(f"hydra.job.env_copy names {error}, which is not set. Set it or remove it.") from None
            config.hydra.job.config_name = self.name
            job: Any = OmegaConf.to_container(OmegaConf.masked_copy(config, [str(k) for k in config if k != "hydra"]))
            return Composed(config, job)

    def composed(self, lines: Sequence[str]) -> Composed:
        return self._composed(tuple(str(o.input_line) for o in map(self.parse, lines) if self.is_choice(o)))

    def resolved(self, data: dict[str, Any], composed: Composed) -> dict[str, Any]:
        """With `${…}` filled in. `${now:…}` gives one time for the whole command."""
        if "${" not in repr(data) and "???" not in repr(data):
            return data
        outer = HydraConfig.instance().cfg  # the caller may be a Hydra application itself
        try:
            HydraConfig.instance().cfg = OmegaConf.create({"hydra": composed.config.hydra})  # type: ignore[assignment]
            config = OmegaConf.create({"hydra": composed.config.hydra, **data})
            OmegaConf.get_cache(config).update(self._resolver_cache)
            with explained(self._options):
                nodes = {key: config[key] for key in data}
                values = {
                    key: OmegaConf.to_container(node, resolve=True, throw_on_missing=True)
                    if OmegaConf.is_config(node)
                    else node
                    for key, node in nodes.items()
                }
            self._resolver_cache = OmegaConf.get_cache(config)
            return values
        finally:
            HydraConfig.instance().cfg = outer

    def job(self, lines: Sequence[str], sweeping: bool = False) -> dict[str, Any]:
        """The point's config as plain data, not yet checked."""
        composed = self.composed(lines)
        data = copy.deepcopy(composed.job)
        for override in map(self.parse, lines):
            if not self.is_choice(override):
                overrides.apply(data, override)
        if self._named and not data.get("name"):
            data["name"] = self.name
        self._adopt_hydra_keys(data, composed.config.hydra, sweeping)
        data = self.resolved(data, composed)
        if not data.get("name"):
            model = _get(data, "backend", "model") or _get(data, "model", "name_or_path") or _get(data, "model", "name")
            data["name"] = "sweep" if sweeping else Path(str(model)).name
        return data

    @staticmethod
    def _adopt_hydra_keys(data: dict[str, Any], hydra: DictConfig, sweeping: bool) -> None:
        """Hydra's ways to name the output folder and to set variables mean the same here."""
        raw: Any = OmegaConf.to_container(hydra.sweep if sweeping else hydra.run)
        if not data.get("output_dir") and not raw["dir"].endswith("/${now:%Y-%m-%d}/${now:%H-%M-%S}"):
            data["output_dir"] = raw["dir"]
        variables: Any = OmegaConf.to_container(hydra.job.env_set)
        if variables and isinstance(data.get("launcher"), dict):
            data["launcher"]["env"] = variables | (data["launcher"].get("env") or {})

    def experiment(self, lines: Sequence[str], sweeping: bool = False) -> Experiment:
        data = self.job(lines, sweeping)
        try:
            return Experiment.from_dict(data)
        except ConfigError as error:
            place = self._place_of(error.key, lines) if error.key else None
            raise ConfigError(f"{place}: {error}" if place else str(error)) from None

    def _place_of(self, key: str, lines: Sequence[str]) -> str | None:
        """The file and line that gave a key its value, unless an override did."""
        parsed = [self.parse(line) for line in lines]
        overridden = [f"{o.key_or_group}." for o in parsed if not self.is_choice(o)]
        if any(f"{key}.".startswith(other) or other.startswith(f"{key}.") for other in overridden):
            return None
        choices = [str(o.input_line) for o in parsed if self.is_choice(o)]
        sources = [source for source in self.loader.get_sources() if isinstance(source, YamlSource)]
        with warnings.catch_warnings(action="ignore"):
            merged = self.loader.compute_defaults_list(self.primary, choices, RunMode.MULTIRUN).defaults
        for entry in reversed(merged):
            name, package = str(entry.config_path), f"{entry.package}." if entry.package else ""
            source = next((source for source in sources if source.is_config(name)), None)
            if source and key.startswith(package) and (place := source.place_of(name, key.removeprefix(package))):
                return place
        return None


def _get(data: dict[str, Any], group: str, key: str) -> Any:
    return data[group].get(key) if isinstance(data.get(group), dict) else None

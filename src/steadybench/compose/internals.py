"""The private parts of Hydra and OmegaConf that we use. No other module names one.

They are needed to read files our own way, to learn which file set a key, and to hold limits: a few lines of aliases,
`${…}` or `defaults` can stand for more than fits in memory.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

from hydra import version
from hydra._internal import defaults_list
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra._internal.hydra import Hydra
from hydra._internal.sources_registry import SourcesRegistry
from hydra._internal.utils import create_config_search_path
from hydra.core.default_element import ResultDefault
from hydra.errors import ConfigCompositionException
from omegaconf import DictConfig, base
from omegaconf._utils import get_omega_conf_dumper, get_yaml_loader
from omegaconf.base import Container
from omegaconf.grammar_parser import parse

from steadybench.core.errors import ConfigError

__all__ = ["FileConfigSource", "Hydra", "get_omega_conf_dumper", "get_yaml_loader"]

MOST_BYTES = 2**20  # of a file, of what its aliases expand to, and of what `${…}` expands to
MOST_LEVELS = 32
MOST_DIGITS = 100  # of a number
MOST_VALUES = 10_000  # in a file, keys included, with each alias counted as all that it stands for
MOST_REFERENCES = 500  # `${…}` in a file, and those followed for one point
MOST_CONFIGS = 200  # that one `defaults` list draws in, however indirectly

# Left alone, OmegaConf spends most of its time parsing a `${…}` again each time that it follows it.
_parsed = lru_cache(maxsize=1024)(parse)
_patching = threading.RLock()


def register(source: type[FileConfigSource]) -> None:
    if version.getbase() is version._UNSPECIFIED_:  # the caller may be a Hydra application with a version of its own
        version.setbase("1.3")
    SourcesRegistry.instance().register(source)


class Loader(ConfigLoaderImpl):
    merged: list[ResultDefault]  # the configs of the latest composition, in order

    def __init__(self, places: Sequence[str]) -> None:
        search_path = create_config_search_path(None)
        for place in reversed(places):
            search_path.prepend("steadybench", place)
        super().__init__(search_path)

    def _compose_config_from_defaults_list(self, defaults: list[ResultDefault], repo: Any) -> DictConfig:
        self.merged = defaults
        return super()._compose_config_from_defaults_list(defaults, repo)


@contextmanager
def _wrapped(owner: Any, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    original = getattr(owner, name)
    setattr(owner, name, lambda *arguments, **options: wrapper(original, *arguments, **options))
    try:
        yield
    finally:
        setattr(owner, name, original)


class _Meter:
    def __init__(self) -> None:
        self.refusal: ConfigError | None = None
        self._references = self._characters = self._configs = 0
        self._open: list[str] = []

    def follow(self, original: Callable[..., Any], container: Container, **options: Any) -> Any:
        self._references += 1
        if self._references > MOST_REFERENCES or self._characters > MOST_BYTES:
            key = self.refusal.key if self.refusal else options["value"]._get_full_key(None).partition("[")[0]
            self.refusal = ConfigError(
                f"Filling in ${{…}} at {key} passes the limit of {MOST_REFERENCES} references or "
                f"{MOST_BYTES >> 20} MiB of text for one point. Write the values out.",
                key,
            )
            raise self.refusal
        found = original(container, **options)
        self._characters += len(str(found))
        return found

    def include(self, original: Callable[..., Any], **options: Any) -> Any:
        entry = options["root"].node
        if entry.is_virtual() or not entry.get_name():
            return original(**options)
        if not self._open:
            self._configs = 0
        self._configs += 1
        name = entry.get_config_path()
        if name in self._open:
            circle = " → ".join([*self._open[self._open.index(name) :], name])
            raise ConfigCompositionException(
                f"In '{self._open[-1]}': the config {name} lists itself under 'defaults' ({circle}). Remove that "
                "entry, or give your file a name of its own."
            )
        if self._configs > MOST_CONFIGS or len(self._open) >= MOST_LEVELS:
            raise ConfigCompositionException(
                f"In '{self._open[-1]}': the 'defaults' lists pass the limit of {MOST_CONFIGS} configs or "
                f"{MOST_LEVELS} levels. List each config once."
            )
        self._open.append(name)
        try:
            return original(**options)
        finally:
            self._open.pop()


@contextmanager
def bounded() -> Iterator[None]:
    """Counts the steps of Hydra and OmegaConf, which have no limits of their own and no hook for one."""
    meter = _Meter()
    with (
        _patching,
        _wrapped(Container, "_resolve_interpolation_from_parse_tree", meter.follow),
        _wrapped(base, "parse", lambda original, text: _parsed(text)),
        _wrapped(defaults_list, "_create_defaults_tree_impl", meter.include),
    ):
        try:
            yield
        finally:
            if meter.refusal:  # OmegaConf rewords an error, or swallows it
                raise meter.refusal from None

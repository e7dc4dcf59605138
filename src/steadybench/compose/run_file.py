"""The run file of `bench tradeoff`, and its overrides."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from hydra.core.utils import setup_globals
from omegaconf import OmegaConf

from steadybench.compose.explain import explained
from steadybench.compose.source import overridden, read_yaml, without_suffix
from steadybench.compose.yaml_file import place_of
from steadybench.config.run_file import RunFile
from steadybench.core import redact
from steadybench.core.errors import ConfigError


def read(path: Path, lines: Sequence[str]) -> RunFile:
    """Raises ConfigError."""
    written = read_yaml(path)
    dataset = written.get("dataset")
    if isinstance(dataset, dict) and isinstance(name := dataset.get("path"), str) and name:
        beside = os.path.join(path.parent, name)  # a folder of data, which `read_yaml` cannot tell from a hub name
        dataset["path"] = beside if os.path.isdir(beside) and not os.path.exists(name) else name
    written = overridden(written, lines)
    setup_globals()
    with explained(lambda group: []):
        data: Any = OmegaConf.to_container(OmegaConf.create(written), resolve=True, throw_on_missing=True)
    redact.remember(data)
    return RunFile.from_dict(data | {"name": data.get("name") or without_suffix(path.name)})


@contextmanager
def naming_the_line(path: Path, lines: Sequence[str]) -> Iterator[None]:
    """Adds the file and line to the refusal of a key, unless an override gave the key its value."""
    try:
        yield
    except ConfigError as error:
        key, others = f"{error.key}.", [f"{line.partition('=')[0].lstrip('+~')}." for line in lines]
        from_file = error.key and not any(key.startswith(other) or other.startswith(key) for other in others)
        if from_file and error.key and (place := place_of(path, error.key)):
            raise ConfigError(f"{place}: {error}") from None
        raise

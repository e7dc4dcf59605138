"""The run file of `bench tradeoff`, and its overrides."""

import os
from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from hydra.core.utils import setup_globals
from omegaconf import OmegaConf

from steadybench.compose.overrides import overridden
from steadybench.compose.search import explained, without_suffix
from steadybench.compose.yaml_file import place_of, placed, read_yaml
from steadybench.config.run_file import RunFile
from steadybench.config.values import map_at
from steadybench.core import redact


def read(path: Path, lines: Sequence[str]) -> RunFile:
    """Raises ConfigError."""
    written = read_yaml(path)
    dataset = map_at(written, "dataset")
    if isinstance(name := dataset.get("path"), str) and name:
        beside = os.path.join(path.parent, name)  # a folder of data, which `read_yaml` cannot tell from a hub name
        dataset["path"] = beside if os.path.isdir(beside) and not os.path.exists(name) else name
    written = overridden(written, lines)
    setup_globals()
    with explained():
        data: Any = OmegaConf.to_container(OmegaConf.create(written), resolve=True, throw_on_missing=True)
    redact.remember(data)
    return RunFile.from_dict(data | {"name": data.get("name") or without_suffix(path.name)})


def naming_the_line(path: Path, lines: Sequence[str]) -> AbstractContextManager[None]:
    """Adds the file and line to the refusal of a key, unless an override gave the key its value."""
    typed = [f"{line.partition('=')[0].lstrip('+~')}." for line in lines]

    def find(key: str) -> str | None:
        is_typed = any(f"{key}.".startswith(other) or other.startswith(f"{key}.") for other in typed)
        return place_of(path, key) if key and not is_typed else None

    return placed(find)

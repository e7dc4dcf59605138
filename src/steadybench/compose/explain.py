"""Hydra's and OmegaConf's errors, as messages that name the key and the way out."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from hydra.errors import HydraException, MissingConfigException
from omegaconf.errors import OmegaConfBaseException

from steadybench.compose.internals import bounded
from steadybench.compose.yaml_file import place_in_defaults, place_of
from steadybench.config import optimum_benchmark
from steadybench.core.errors import ConfigError, suggest


def _missing(error: MissingConfigException, options: Callable[[str], list[str]]) -> str:
    group, _, name = (error.missing_cfg_file or "").partition("/")
    if reason := optimum_benchmark.why_absent(group, name):
        return reason
    if group == "hydra":
        kind, _, name = name.partition("/")
        group = f"hydra/{kind}"
    if not name or not options(group):
        return (
            f"The config {error.missing_cfg_file} was not found in --config-dir, in ./configs or among the packaged "
            f"ones. {suggest(error.missing_cfg_file, options(''), 'names')}"
        )
    if name.startswith("submitit"):
        return (
            f"{group}={name} needs hydra-submitit-launcher, which is not installed. Install it with: pip install "
            'hydra-submitit-launcher (or, in a checkout of steadybench: pip install ".[slurm]")'
        )
    hint = f" For a hub name or a folder, use backend.model={name}." if group == "model" else ""
    return f"{group}={name} is not a choice. {suggest(name, options(group))}{hint}"


def _located(text: str, file_of: Callable[[str], Path | None], find: Callable[[Path], str | None]) -> str:
    """The start of a message, for an error whose text starts with the name of a config."""
    named = re.match(r"In '?(.+?)'?: ", text)
    file = file_of(named[1]) if named else None
    return f"{find(file) or file}: " if file else ""


@contextmanager
def explained(
    options: Callable[[str], list[str]] = lambda group: [], file_of: Callable[[str], Path | None] = lambda name: None
) -> Iterator[None]:
    """Also holds the limits. `options` lists a group's choices, and `file_of` finds a config."""
    try:
        with bounded():
            yield
    except MissingConfigException as error:
        last = str(error.missing_cfg_file).rpartition("/")[2]
        where = _located(str(error), file_of, lambda file: place_in_defaults(file, last))
        raise ConfigError(f"{where if ', line ' in where else ''}{_missing(error, options)}") from None
    except RecursionError:
        raise ConfigError("A ${…} is nested too deeply, or leads back to itself. Write its value out.") from None
    except (HydraException, OmegaConfBaseException, ValueError) as error:
        cause = error if isinstance(error, OmegaConfBaseException) else error.__cause__ or error.__context__
        text = " ".join(str(error).split())
        if isinstance(cause, OmegaConfBaseException):
            key = str(cause.full_key or "").partition("[")[0]
            where = _located(text, file_of, lambda file: place_of(file, key)) + (f"{key}: " if key else "")
            text = f"{where}{str(cause).splitlines()[0].rstrip('.')}. Correct that key."
            raise ConfigError(text, key if cause is error else None) from None
        if twice := re.search(r"Multiple values for (\S+?)\. |(\S+) appears more than once", text):
            group = twice[1] or twice[2]
            text = f"{group} is chosen twice. Write '- override {group}: CHOICE', last in the 'defaults' list."
        elif where := _located(text, file_of, lambda file: place_of(file, "defaults")):
            text = where + text.partition(": ")[2]
        raise ConfigError(text) from None

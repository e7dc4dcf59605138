"""Hydra's and OmegaConf's errors, as messages that name the key and the way out."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from hydra.errors import HydraException, MissingConfigException
from omegaconf.errors import OmegaConfBaseException

from steadybench.errors import ConfigError, suggest


def _missing(error: MissingConfigException, options: Callable[[str], list[str]]) -> str:
    group, _, name = (error.missing_cfg_file or "").partition("/")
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


@contextmanager
def explained(options: Callable[[str], list[str]]) -> Iterator[None]:
    """`options` lists a group's choices."""
    try:
        yield
    except MissingConfigException as error:
        raise ConfigError(_missing(error, options)) from None
    except RecursionError:
        raise ConfigError("A config lists itself under 'defaults'. Give your file a name of its own.") from None
    except (HydraException, OmegaConfBaseException, ValueError) as error:
        cause = error if isinstance(error, OmegaConfBaseException) else error.__cause__ or error.__context__
        text = " ".join(str(error).split())
        file = re.match(r"In '(.+?)':", text)
        if isinstance(cause, OmegaConfBaseException):
            where = "".join(f"{part}: " for part in (file and f"In the config {file[1]}", cause.full_key) if part)
            text = f"{where}{str(cause).splitlines()[0].rstrip('.')}. Correct that key."
        elif twice := re.search(r"Multiple values for (\S+?)\. |(\S+) appears more than once", text):
            group = twice[1] or twice[2]
            text = f"{group} is chosen twice. Write '- override {group}: CHOICE', last in the 'defaults' list."
        raise ConfigError(text) from None

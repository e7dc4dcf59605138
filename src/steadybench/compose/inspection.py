"""Hydra's flags that print and run nothing: --cfg, --info, --hydra-help and tab completion."""

import argparse
import copy
import io
import sys
from contextlib import redirect_stdout
from dataclasses import asdict
from typing import Any

import yaml

from steadybench.compose.composer import Composer
from steadybench.compose.grid import Grid
from steadybench.compose.internals import Hydra, get_omega_conf_dumper
from steadybench.compose.search import explained
from steadybench.core import redact
from steadybench.core.errors import ConfigError, suggest


def _config(composer: Composer, options: argparse.Namespace) -> str:
    data: Any = {}
    grid = Grid(composer, options.overrides, options.multirun)
    if options.cfg != "job":
        hydra: Any = copy.deepcopy(grid.base.hydra)
        hydra = {key: value for key, value in hydra.items() if key not in ("help", "hydra_help")}
        hydra["job"] |= {"id": None, "num": 0}
        hydra["runtime"]["output_dir"] = None
        data = {"hydra": grid.filled_in(0, "_", hydra) if options.resolve else hydra}
    if options.cfg != "hydra":
        experiment = grid[0].experiment
        if experiment.refusal:
            print(f"note: this would be refused. {redact.scrub(experiment.refusal)}", file=sys.stderr)
        data |= asdict(experiment)
    data = redact.redacted(data)
    for part in options.package.split(".") if options.package not in (None, "_global_") else ():
        if not isinstance(data, dict) or part not in data:
            known = suggest(part, data, "keys") if isinstance(data, dict) else ""
            raise ConfigError(f"--package {options.package} is not in the config. {known}")
        data = data[part]
    if not isinstance(data, dict | list):
        return f"{data}\n"
    unicode = "utf" in str(sys.stdout.encoding).lower()  # elsewhere YAML's escapes keep what would be printed as `?`
    return yaml.dump(data, Dumper=get_omega_conf_dumper(), allow_unicode=unicode, sort_keys=False)


def inspect(composer: Composer, options: argparse.Namespace, parser: argparse.ArgumentParser) -> None:
    if options.cfg:
        sys.stdout.write(_config(composer, options))
        return
    text = io.StringIO()
    search = composer.search
    hydra = Hydra("bench", search.loader)
    with explained(search), redirect_stdout(text):
        if options.shell_completion:
            hydra.shell_completion(search.primary, options.overrides)
        elif options.hydra_help:
            hydra.hydra_help(search.primary, parser, options)
        else:
            choices = [line for line in options.overrides if composer.is_choice(composer.parse(line))]
            hydra.show_info(options.info, search.primary, choices)
    sys.stdout.write(redact.scrub(text.getvalue()))

"""Hydra's flags that print and run nothing: --cfg, --info, --hydra-help and tab completion."""

import argparse
import io
import sys
from contextlib import redirect_stdout
from dataclasses import asdict
from typing import Any

from omegaconf import OmegaConf

from steadybench import redact
from steadybench.compose.composer import Composer
from steadybench.compose.explain import explained
from steadybench.compose.grid import Grid
from steadybench.errors import ConfigError, suggest


def _config(composer: Composer, options: argparse.Namespace) -> str:
    data: Any = {}
    grid = Grid(composer, options.overrides, options.multirun)
    if options.cfg != "job":
        hydra: Any = OmegaConf.to_container(grid.base.config.hydra)
        hydra = {key: value for key, value in hydra.items() if key not in ("help", "hydra_help")}
        hydra["job"] |= {"id": None, "num": 0}
        hydra["runtime"]["output_dir"] = None
        data = composer.resolved({"hydra": hydra}, grid.base) if options.resolve else {"hydra": hydra}
    if options.cfg != "hydra":
        experiment = grid[0].experiment
        if experiment.refusal:
            print(f"note: this would be refused. {redact.scrub(experiment.refusal)}", file=sys.stderr)
        data |= asdict(experiment)
    for part in options.package.split(".") if options.package not in (None, "_global_") else ():
        if not isinstance(data, dict) or part not in data:
            known = suggest(part, data, "keys") if isinstance(data, dict) else ""
            raise ConfigError(f"--package {options.package} is not in the config. {known}")
        data = redact.redacted(data)[part]
    return OmegaConf.to_yaml(redact.redacted(data)) if isinstance(data, dict | list) else f"{data}\n"


def inspect(composer: Composer, options: argparse.Namespace, parser: argparse.ArgumentParser) -> None:
    text = io.StringIO()
    with explained(composer.loader.get_group_options), redirect_stdout(text):
        if options.shell_completion:
            composer.hydra.shell_completion(composer.primary, options.overrides)
        elif options.hydra_help:
            composer.hydra.hydra_help(composer.primary, parser, options)
        elif options.info:
            choices = [line for line in options.overrides if composer.is_choice(composer.parse(line))]
            composer.hydra.show_info(options.info, composer.primary, choices)
        else:
            text.write(_config(composer, options))
    sys.stdout.write(redact.scrub(text.getvalue()))

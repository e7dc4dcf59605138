"""The flags that several subcommands share."""

import argparse
from typing import TYPE_CHECKING, NoReturn

from steadybench.core.errors import ConfigError

if TYPE_CHECKING:
    from steadybench.compose.composer import Composer


class Parser(argparse.ArgumentParser):
    def __init__(self, prog: str, description: str, epilog: str = "", usage: str | None = None) -> None:
        formatter = argparse.RawDescriptionHelpFormatter
        super().__init__(prog, usage, description, epilog, formatter_class=formatter, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        raise ConfigError(f"{message}. See `{self.prog} --help`.")

    def add_config_arguments(self) -> None:
        self.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="set an option, or choose in a group")
        self.add_argument("--config-name", "-cn", metavar="NAME", help="a config's name, or a YAML file")
        self.add_argument(
            "--config-dir",
            "-cd",
            "--config-path",
            "-cp",
            action="append",
            default=[],
            metavar="DIR",
            help="look for configs here, before ./configs and the packaged ones",
        )
        self.add_argument("--multirun", "-m", action="store_true", help="sweep: key=a,b other=range(1,4)")


def composer_for(options: argparse.Namespace) -> "Composer":
    from steadybench.compose.composer import Composer  # importing Hydra would double the time of --help

    return Composer(options.config_name, options.config_dir)

"""The flags that several subcommands share."""

import argparse
from pathlib import Path
from typing import NoReturn

from steadybench.core.errors import ConfigError


def user_path(text: str) -> Path:
    return Path(text).expanduser()


class Parser(argparse.ArgumentParser):
    def __init__(self, prog: str, description: str, epilog: str = "", usage: str | None = None) -> None:
        formatter = argparse.RawDescriptionHelpFormatter
        super().__init__(prog, usage, description, epilog, formatter_class=formatter, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        raise ConfigError(f"{message}. See `{self.prog} --help`.")

    def add_repeatable(self, *flags: str, metavar: str, help: str) -> None:
        self.add_argument(*flags, action="append", default=[], metavar=metavar, help=help)

    def add_config_arguments(self) -> None:
        self.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="set an option, or choose in a group")
        self.add_argument("--config-name", "-cn", metavar="NAME", help="a config's name, or a YAML file")
        purpose = "look for configs here, before ./configs and the packaged ones"
        self.add_repeatable("--config-dir", "-cd", "--config-path", "-cp", metavar="DIR", help=purpose)
        self.add_argument("--multirun", "-m", action="store_true", help="sweep: key=a,b other=range(1,4)")

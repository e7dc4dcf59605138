"""The flags that several subcommands share."""

import argparse
from pathlib import Path
from typing import NoReturn

from steadybench.core.errors import ConfigError


def user_path(text: str) -> Path:
    return Path(text).expanduser()


def _spelling(action: argparse.Action) -> str:
    value = action.metavar or ("|".join(action.choices) if action.choices else action.dest.upper())
    return f"{', '.join(action.option_strings[:2])} {'' if action.nargs == 0 else value}".strip()


class Parser(argparse.ArgumentParser):
    """The description holds the examples, which take the place of a usage line."""

    def __init__(self, prog: str, description: str, epilog: str = "") -> None:
        super().__init__(prog, description=description, epilog=epilog, allow_abbrev=False)

    def format_help(self) -> str:
        """One line for each argument, so that it fits a screen."""
        shown = [each for each in self._actions if each.help != argparse.SUPPRESS and each.dest != "help"]
        rows = {_spelling(each): (each.help or "") % vars(each) for each in shown}
        width = max(map(len, rows))
        lines = "\n".join(f"  {spelling:<{width}}  {purpose}" for spelling, purpose in rows.items())
        return f"{self.description}\n\narguments:\n{lines}\n\n{self.epilog}".rstrip() + "\n"

    def error(self, message: str) -> NoReturn:
        raise ConfigError(f"{message}. See `{self.prog} --help`.")

    def flags_with_values(self) -> set[str]:
        return {flag for action in self._actions if action.nargs != 0 for flag in action.option_strings}

    def add_repeatable(self, *flags: str, metavar: str, help: str) -> None:
        self.add_argument(*flags, action="append", default=[], metavar=metavar, help=help)

    def add_config_arguments(self) -> None:
        self.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="set an option, or choose in a group")
        self.add_argument("--config-name", "-cn", metavar="NAME", help="a config's name, or a YAML file")
        purpose = "look for configs here, before ./configs and the packaged ones"
        self.add_repeatable("--config-dir", "-cd", "--config-path", "-cp", metavar="DIR", help=purpose)
        self.add_argument("--multirun", "-m", action="store_true", help="sweep: key=a,b other=range(1,4)")

"""The templates. Every value that they are given is escaped, and loses its control codes."""

from functools import cache
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from steadybench.views.document import Table, printable


@cache
def _templates() -> Environment:
    templates = Environment(
        loader=PackageLoader("steadybench.views.html"),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=lambda value: printable(value) if type(value) is str else value,  # what is markup already is no str
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    templates.tests["table"] = lambda block: isinstance(block, Table)
    return templates


def render(template: str, **values: Any) -> str:
    return _templates().get_template(template).render(values)

"""Changing for a while what a library reads from the process, where it takes no argument for it."""

from collections.abc import Iterator, Mapping, MutableMapping
from contextlib import contextmanager
from typing import Any


def _put(place: MutableMapping[str, Any], values: Mapping[str, Any]) -> None:
    for name, value in values.items():
        if value is None:
            place.pop(name, None)
        else:
            place[name] = value


@contextmanager
def items(place: MutableMapping[str, Any], values: Mapping[str, Any]) -> Iterator[None]:
    """`place` is `os.environ`, or the `vars` of a module. None removes one."""
    before = {name: place.get(name) for name in values}
    _put(place, values)
    try:
        yield
    finally:
        _put(place, before)

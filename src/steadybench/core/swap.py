"""Changing for a while what a library reads from the process, where it takes no argument for it."""

from collections.abc import Iterator, Mapping, MutableMapping
from contextlib import contextmanager
from typing import Any


@contextmanager
def items(place: MutableMapping[str, Any], values: Mapping[str, Any]) -> Iterator[None]:
    """`place` is `os.environ`, or the `vars` of a module."""
    before = {name: place[name] for name in values if name in place}
    place.update(values)
    try:
        yield
    finally:
        for name in values.keys() - before.keys():
            place.pop(name, None)
        place.update(before)

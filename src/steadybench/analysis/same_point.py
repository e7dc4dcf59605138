"""Finds the stored results that measure the same point."""

import json
from collections import defaultdict
from collections.abc import Callable, Sequence

from steadybench.config.experiment import without
from steadybench.config.schema import Role
from steadybench.core.errors import ConfigError, suggest
from steadybench.core.result import Result


def _under(key: str, prefixes: Sequence[str]) -> bool:
    return any(f"{key}.".startswith(f"{prefix}.") for prefix in prefixes)


def _grouped(
    results: Sequence[Result], roles: Sequence[Role] = (), ignored: Sequence[str] = ()
) -> dict[str, list[Result]]:
    groups = defaultdict(list)
    for result in results:
        settings = {key: value for key, value in without(result.settings, *roles).items() if not _under(key, ignored)}
        groups[json.dumps(settings, sort_keys=True)].append(result)
    return groups


def newest(results: Sequence[Result]) -> list[Result]:
    return [max(group, key=lambda result: result.created_at) for group in _grouped(results).values()]


def pair_up(
    old: list[Result], new: list[Result], ignored: Sequence[str]
) -> tuple[list[tuple[Result, Result]], list[Result], list[Result]]:
    """The pairs, then the results of each side that have no partner, or more than one."""
    keys = dict.fromkeys(key for result in (*old, *new) for key in result.settings)
    for prefix in ignored:
        if not any(_under(key, [prefix]) for key in keys):
            raise ConfigError(f"--ignore {prefix} is set in none of the results. {suggest(prefix, keys, 'keys')}")
    paired = []
    # Equal settings pair first. Those left may differ in how long they were measured, and then in where they ran.
    for roles, prefixes in (
        ([], ()),
        ([Role.EFFORT], ()),
        ([Role.EFFORT], ignored),
        ([Role.EFFORT, Role.PLACE], ignored),
    ):
        before, after = _grouped(old, roles, prefixes), _grouped(new, roles, prefixes)
        for key in [key for key, group in before.items() if len(group) == len(after.get(key, ())) == 1]:
            paired.append((before.pop(key)[0], after.pop(key)[0]))
        old, new = ([result for group in groups.values() for result in group] for groups in (before, after))
    return paired, old, new


def labels(results: Sequence[Result]) -> Callable[[Result], str]:
    """Names a point by the settings that tell it from the others."""
    keys = dict.fromkeys(key for result in results for key in result.settings)
    varying = [key for key in keys if any(r.settings.get(key) != results[0].settings.get(key) for r in results)]

    def label(result: Result) -> str:
        return " ".join(f"{key}={result.settings.get(key, 'default')}" for key in varying) or result.point

    return label

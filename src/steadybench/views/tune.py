"""A tune as a document: the answer, how to run it, the keys that mattered, and every point's standing."""

import math
import shlex
from collections.abc import Iterator, Sequence

from steadybench.analysis import query
from steadybench.analysis.rows import grouped
from steadybench.analysis.tuned import Standing, Tuning
from steadybench.core.metrics import definition, is_score
from steadybench.views import capacity, units
from steadybench.views.document import Document, Line, Mark, Table
from steadybench.views.notices import NOTES, about_secrets, where
from steadybench.views.sweep import setting_text, short_names

_BREAKS = "fails or misses a bound with the leader's other settings"
_STYLES = {"winner": "bold green", "tie": "bold green", "undecided": "bold yellow", "none": "bold red"}
_FATES = {"same": "same thing", "out_of_bounds": "out of bounds"}
_RAN = ("leader", "finalist", "raced", "screened", "hopeless", "same", "out_of_bounds")
_MEMORY = {"memory.device_peak": "GPU memory", "memory.peak": "peak memory"}
_MOST_ROWS = 20


def _settings(overrides: Sequence[str]) -> dict[str, str]:
    return {key.lstrip("+"): value for key, _, value in (line.partition("=") for line in overrides)}


class Names:
    """Points by as little as tells them apart."""

    def __init__(self, tuning: Tuning) -> None:
        keys = list(dict.fromkeys(key for point in tuning.points for key in _settings(point.overrides)))
        self.keys = dict(zip(keys, short_names(keys), strict=True))

    def of(self, overrides: Sequence[str]) -> str:
        return " ".join(f"{self.keys.get(k, k)}={setting_text(v)}" for k, v in _settings(overrides).items())

    def of_axis(self, name: str) -> str:
        return " with ".join(self.keys.get(key, key) for key in name.split(" + "))


def _percent(share: float) -> str:
    return f"{share + 0.0:,.{0 if abs(share) >= 0.0995 else 1}%}".replace("-0.0%", "0.0%")


def _ends(low: float, high: float) -> str:
    """Rounded outward where they would look alike."""
    if _percent(low) == _percent(high) and low != high:
        steps = 100 if abs(high) >= 0.0995 else 1000
        low, high = math.floor(low * steps) / steps, math.ceil(high * steps) / steps
    return f"{_percent(low)} to {_percent(high)}"


def _than(metric: str, gain: float) -> str:
    """What follows a point's name, up to the thing that it is compared with."""
    row, amount = definition(metric), _percent(abs(gain))
    if row.unit == "s":
        time = "time" if row.method and metric.endswith(".latency") else f"time ({metric})"
        return f"takes {amount} {'less' if gain >= 0 else 'more'} {time} than"
    if row.unit.endswith("/s"):
        return f"is {amount} {'faster' if gain >= 0 else 'slower'} than"
    return f"has {amount} {'more' if (gain >= 0) == row.higher_is_better else 'less'} {metric} than"


def _memory(tuning: Tuning) -> str:
    own, other = tuning.points[0].figures, tuning.reference.figures if tuning.reference else {}
    name = next((name for name in _MEMORY if own.get(name) and other.get(name)), None)
    if not name or name == tuning.objective or abs(change := own[name] / other[name] - 1) < 0.1:
        return ""
    return f", with {abs(change):.0%} {'more' if change > 0 else 'less'} {_MEMORY[name]}"


def _sentence(tuning: Tuning, names: Names) -> str:
    best, reference = tuning.best, tuning.reference
    if not (best and reference):
        ran = any(point.fate in _RAN for point in tuning.points)
        return (
            "Interrupted before a point was found."
            if tuning.interrupted
            else (
                f"No point keeps {' and '.join(tuning.where)}."
                if ran and tuning.where
                else f"No point has {tuning.objective}."
                if ran
                else "No point ran."
            )
        )
    leader, other = (
        names.of(best.overrides),
        "your config" if tuning.reference_is_config else names.of(reference.overrides),
    )
    if best.gain is None:
        return f"{leader} has the best {tuning.objective}."
    if best.interval == [0, 0]:
        same = f", which is {other}," if tuning.reference_is_config and best.is_reference else ""
        place = {"winner": "is the best", "tie": "is as good as any", "undecided": "leads so far"}[tuning.verdict]
        return f"{leader}{same} {place}."
    low, high = sorted(end if best.gain >= 0 else -end for end in best.interval or (0, 0))
    interval = _ends(low, high) if best.interval else "not confirmed"
    return f"{leader} {_than(tuning.objective, best.gain)} {other} ({interval}){_memory(tuning)}."


def _about_config(tuning: Tuning) -> Iterator[Line]:
    """The sweep need not hold the config's own values, so its leader may be a step back."""
    best, config = tuning.best, tuning.reference if tuning.reference_is_config else None
    if best and config and best.interval and best.interval[1] < 0:
        if config.fate == "out_of_bounds":
            yield Line("That is the price of the bounds, which your config does not keep.")
        else:
            yield Line("Keep your config: no point of this sweep is as good.", "bold yellow")


def _about_rivals(tuning: Tuning, names: Names) -> Iterator[Line]:
    if tuning.tied:
        others = "; ".join(map(names.of, tuning.tied))
        yield Line(f"As good, to within {100 * tuning.threshold:g}%: {others}.")
    elif rival := next((point for point in tuning.points if point.fate == "finalist" and point.interval), None):
        yield Line(f"The runner-up, {names.of(rival.overrides)}, {_than(tuning.objective, rival.gain or 0)} that.")
    if tuning.verdict == "undecided" and is_score(tuning.objective) and tuning.is_complete and not tuning.interrupted:
        yield Line("These examples cannot tell the leaders apart. Score more of them, or raise --threshold.", "yellow")
    elif tuning.verdict == "undecided" and not any(found.limited_by == "client" for found in tuning.capacities):
        cause = "It was interrupted" if tuning.interrupted else "The budget ended"
        again = shlex.join([*tuning.command, "resume=true"]) if tuning.command else "run it again with resume=true"
        yield Line(f"{cause}, and nothing is lost.{about_secrets(again)} To go on:", "yellow", command=again)


def _about_keys(tuning: Tuning, names: Names) -> Iterator[Line]:
    titles = {True: "Mattered", False: "Did not matter", None: "Too close to tell"}
    keys = grouped((key.mattered, key) for key in tuning.keys) if len(tuning.keys) > 1 else {}
    for mattered in filter(keys.__contains__, titles):
        parts = []
        for key in sorted(keys[mattered], key=lambda key: key.gain or 0):
            values = ", ".join(map(setting_text, _settings(key.overrides).values()))
            cost = f"is {_percent(-key.gain)} worse" if key.gain is not None else _BREAKS
            parts.append(names.of_axis(key.name) + f" ({values} {cost})" * bool(key.overrides))
        yield Line(f"{titles[mattered]}: {', '.join(parts)}.")


def _figure(key: str, value: float | None) -> str:
    metric = query.metric_of(key)
    return "" if value is None or not metric else units.figure(metric.name, value)


def _behind(point: Standing) -> list[str]:
    if point.gain is None or point.fate in ("leader", "same"):
        return ["", ""]
    low, high = sorted(-end for end in point.interval or (0, 0))
    is_worth_giving = point.interval and high - low < 1
    return [
        "~" * (not point.interval) + _percent(-point.gain),
        _ends(low, high) * bool(is_worth_giving),
    ]


def _table(tuning: Tuning, names: Names, points: Sequence[Standing]) -> Table:
    figures = list(dict.fromkeys(key for point in points for key in point.figures if key != tuning.objective))
    headers = ["#", *names.keys.values(), "Outcome", "Worse by", "Interval", "Heats", tuning.objective, *figures]
    table = Table(headers, ("r" + "l" * (len(names.keys) + 1)).ljust(len(headers), "r"))
    for index, point in enumerate(points):
        settings = _settings(point.overrides)
        row = [str(point.number or index + 1), *(setting_text(settings.get(key)) for key in names.keys)]
        row += [_FATES.get(point.fate, point.fate), *_behind(point), str(point.heats or "")]
        table.rows.append(
            [*row, _figure(tuning.objective, point.value), *(_figure(k, point.figures.get(k)) for k in figures)]
        )
        table.styles[index] = "green" if point.fate == "leader" else "" if point.fate in _RAN else "red"
        table.points[index] = point.number
        if point.gain is not None and point.fate != "same":
            ends = point.interval and sorted(-end for end in point.interval)
            table.marks[index] = Mark(-point.gain, ends, tuning.threshold)
    return table


def _footnotes(tuning: Tuning, shown: int) -> Iterator[Line]:
    sampled = len(tuning.points) != tuning.space
    of = f" of {tuning.space:,}" if tuning.space else " of a continuous space"
    more = f" The best {shown} are shown." if shown < len(tuning.points) else ""
    yield (
        capacity.footnote(tuning)
        if tuning.capacities
        else Line(
            f"{units.counted(len(tuning.points), 'point')}{of * sampled} and {units.counted(tuning.heats, 'heat')} in "
            f"{units.duration(tuning.seconds)}.{more} The figures on the right are from one brief run of each.",
            "dim",
        )
    )
    told = (((p.fate, p.reason), place) for place, p in enumerate(tuning.points, 1) if p.reason)
    for (fate, reason), places in grouped(told).items():
        if fate not in _RAN or places[0] <= shown:
            numbers = [tuning.points[place - 1].number or place for place in places]
            tag = _FATES.get(fate, fate) + where(numbers)
            yield Line(str(reason), "dim" if fate in _RAN else "bold red", tag, points=numbers)
    for notice in tuning.warnings:
        is_note = notice["code"] in NOTES
        yield Line(notice["message"], "dim" if is_note else "yellow", "note" if is_note else "warning")


def summary(tuning: Tuning) -> Document:
    names = Names(tuning)
    word = "No answer" if tuning.verdict == "none" else tuning.verdict.capitalize()
    word = "Capacity" if tuning.capacities and not tuning.exit_code else word
    first, *others = list(capacity.sentences(tuning, names.of)) or [_sentence(tuning, names)]
    lines: Document = [
        Line(f"{word}: {first}", _STYLES[tuning.verdict]),
        *map(Line, others),
        *_about_config(tuning),
        *_about_rivals(tuning, names),
    ]
    if tuning.best:
        lines.append(Line("Run it:", "bold", command=shlex.join(["bench", f"--config-name={tuning.best.config}"])))
        lines.append(Line("or:", "dim", command=shlex.join(tuning.best.command)))
    return [*lines, *_about_keys(tuning, names)]


def details(tuning: Tuning, most: int | None = None) -> Document:
    points, names = tuning.points[: None if tuning.capacities else most], Names(tuning)
    table = capacity.table(tuning, names.of) if tuning.capacities else _table(tuning, names, points)
    return [table, Line(), *_footnotes(tuning, len(points))] if points else []


def describe(tuning: Tuning) -> Document:
    return [*summary(tuning), Line(), *details(tuning, _MOST_ROWS)]

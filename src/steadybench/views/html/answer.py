"""What the report opens with: the best points among those that did the same work, and what they cost.

A goal is a metric by which one point can beat its rivals: the latency, a score, or a size in memory.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from steadybench.analysis.quality_difference import paired
from steadybench.analysis.rows import grouped, within_noise
from steadybench.analysis.verdicts.verdict import Scale
from steadybench.core import store
from steadybench.core.errors import StoreError
from steadybench.core.metrics import definition, is_score
from steadybench.views import units
from steadybench.views.html.entries import LATENCY, Entry, Points, label_of
from steadybench.views.notices import NOTES

_RATES = ("generate.throughput", "forward.throughput")
_MEMORY_NOISE = 0.02
# By the first part of a goal's name: its title, and what completes "This point …".
_WORDS = {
    LATENCY: ("Fastest", "is the fastest"),
    "quality": ("Best quality · {}", "has the best quality"),
    "memory": ("Least memory · {}", "needs the least memory"),
}


@dataclass
class Card:
    title: str
    figure: str
    label: str = ""
    number: int = 0
    lead: str = ""
    is_clear: bool = True
    costs: list[str] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)  # the codes of its warnings
    claim: str = ""


@dataclass
class Contest:
    workload: str
    cards: list[Card]


@dataclass
class Answer:
    headline: str
    remark: str = ""
    contests: list[Contest] = field(default_factory=list)
    cards: list[Card] = field(default_factory=list)  # about all the points together


def memory_metric(entries: list[Entry]) -> str | None:
    """The figure that means the same for all of them. A peak depends on the device, and on how a worker started."""
    measured = [entry for entry in entries if any(name.startswith("memory.") for name in entry.figures)]
    on_gpu = any("memory.device_peak" in entry.figures for entry in measured)
    alike = len({entry.row.start_method for entry in measured}) == 1 and measured[0].row.start_method != "inline"
    names = [*(["memory.device_peak"] if on_gpu else ["memory.peak"] * alike), "memory.weights"]
    return next((name for name in names if measured and all(name in entry.figures for entry in measured)), None)


def _goals(rivals: list[Entry]) -> list[str]:
    """Those on which two or more of them were measured."""
    scored, shared = [entry for entry in rivals if entry.scored], []
    if len({entry.scored.work.inputs for entry in scored if entry.scored}) == 1:
        shared = [name for name in scored[0].scores if all(name in entry.figures for entry in scored)]
    return [goal for goal in (LATENCY, *shared[:1], memory_metric(rivals)) if goal and len(_ranked(goal, rivals)) > 1]


def _ranked(goal: str, entries: list[Entry]) -> list[Entry]:
    able = (entry for entry in entries if goal in entry.figures)
    return sorted(able, key=lambda entry: entry.figures[goal].value, reverse=definition(goal).higher_is_better)


def _is_noise(goal: str, a: Entry, b: Entry) -> bool:
    if goal == LATENCY:
        return within_noise(a.figures[goal], b.figures[goal])
    low, high = sorted((a.figures[goal], b.figures[goal]), key=lambda figure: figure.value)
    if low.value == high.value:
        return True
    if not is_score(goal):
        overlap = bool(low.bounds and high.bounds and low.bounds[1] >= high.bounds[0])
        return overlap or high.value - low.value <= Scale(goal, _MEMORY_NOISE, low.value).limit
    assert a.scored and a.scored.row.path and b.scored and b.scored.row.path
    try:
        with store.reading(a.scored.row.path):
            difference = paired(store.read(a.scored.row.path), store.read(b.scored.row.path), goal)
        return difference.low <= 0 <= difference.high
    except StoreError:  # no example can be paired, so only the two intervals can tell
        return max(low.bounds or [low.value]) >= min(high.bounds or [high.value])


def _gap(goal: str, entry: Entry, other: Entry) -> str:
    """How `entry` stands to `other`, to be followed by the name of the other."""
    ours, theirs = entry.figures[goal].value, other.figures[goal].value
    if is_score(goal) or not (ours and theirs):
        return f"{label_of(goal)} {entry.text(goal)} against {other.text(goal)} for"
    what, ratio = "time" if goal == LATENCY else "memory", ours / theirs
    if ratio >= 2:
        return f"{ratio:,.1f}× the {what} of"
    if what == "time" and ratio <= 0.5:
        return f"{1 / ratio:,.1f}× as fast as"
    return f"{abs(ratio - 1):.0%} {'more' if ratio > 1 else 'less'} {what} than"


def _costs(points: Points, best: Entry, rivals: list[Entry], goals: list[str], keys: list[str]) -> Iterator[str]:
    for goal in goals:
        leader = _ranked(goal, rivals)[0]
        if goal in best.figures and leader is not best and not _is_noise(goal, leader, best):
            yield f"{_gap(goal, best, leader)} {points.label(leader, keys)}"


def _card(title: str, metric: str, entry: Entry, label: str) -> Card:
    doubts = [notice["code"] for notice in entry.row.warnings if notice["code"] not in NOTES]
    return Card(title, entry.text(metric), label, entry.number, doubts=list(dict.fromkeys(doubts)))


def _winners(points: Points, rivals: list[Entry]) -> Iterator[Card]:
    keys, goals = points.differing(rivals), _goals(rivals)
    for goal in goals:
        title, claim = _WORDS[goal.partition(".")[0]]
        best, second, *rest = _ranked(goal, rivals)
        card = _card(title.format(label_of(goal)), goal, best, points.label(best, keys))
        card.claim, card.is_clear, next_best = claim, not _is_noise(goal, best, second), points.label(second, keys)
        card.lead = f"{_gap(goal, best, second)} {next_best}{', the next best' * bool(rest)}."
        if not card.is_clear:
            more = sum(_is_noise(goal, best, other) for other in rest) if goal == LATENCY else 0
            card.lead = f"Cannot be told from {next_best} ({second.text(goal)}){f' or {more} more' * bool(more)}."
        card.costs += _costs(points, best, rivals, goals, keys)
        yield card


def _best_batch(points: Points) -> Iterator[Card]:
    """A larger batch is more work for a call, but the rates of all batch sizes can be compared."""
    families = grouped((entry.work[:2], entry) for entry in points.ok if LATENCY in entry.figures).values()
    for family in families if len(families) <= 3 else ():
        rate = next((name for name in _RATES if all(name in entry.figures for entry in family)), None)
        if not rate or len({entry.work.batch for entry in family}) < 2:
            continue
        best, second, *_ = _ranked(rate, family)
        card = _card("Highest throughput, at any batch size", rate, best, points.label(best))
        card.is_clear = not within_noise(*(e.figures[LATENCY].shared_by(e.work.batch) for e in (best, second)))
        next_best = f"{points.label(second)} ({second.text(rate)})"
        card.lead = f"The next best is {next_best}." if card.is_clear else f"Cannot be told from {next_best}."
        card.costs += _costs(points, best, family, list(filter(None, [LATENCY, memory_metric(family)])), points.keys)
        yield card


def _alone(entry: Entry) -> Answer:
    wanted = [*entry.scores[:2], LATENCY, "generate.ttft", *_RATES, memory_metric([entry])]
    names = [name for name in wanted if name and name in entry.figures]
    cards = [Card(label_of(name), entry.text(name)) for name in names]
    for card, name in zip(cards, names, strict=True):
        figure = entry.figures[name]
        if figure.span and name in entry.scores:
            card.lead = f"95% interval: {' – '.join(units.figure(name, end) for end in figure.span)}"
        elif figure.span:
            card.lead = f"{'95% interval' if figure.trials else 'Most calls'}: {units.span(*figure.span, figure.unit)}"
    if LATENCY in entry.figures:
        return Answer(f"One call takes {entry.text(LATENCY)}", cards=cards)
    return Answer(f"{cards[0].title}: {cards[0].figure}" if cards else "One point was measured", cards=cards)


def _headline(contests: list[Contest]) -> str:
    claim = contests[0].cards[0].claim
    cards = [card for contest in contests for card in contest.cards if card.claim == claim]
    wins = Counter(card.label for card in cards if card.is_clear)
    if not wins:
        return f"Too close to call which setting {claim}"
    (label, count), total = wins.most_common(1)[0], len(cards)
    if total == 1:
        return f"{label} {claim}"
    if count == total:
        return f"{label} {claim} in {'both' if total == 2 else f'all {total:,}'} workloads"
    if len(wins) > 1 and 2 * count <= total:
        return f"Which setting {claim} depends on the workload"
    close = total - wins.total()
    return f"{label} {claim} in {count:,} of {total:,} workloads{f'; too close to call in {close:,}' * bool(close)}"


def answer(points: Points) -> Answer:
    if not points.ok:
        return Answer("No point could be measured")
    if len(points.ok) == 1:
        return _alone(points.ok[0])
    lenders = {id(entry.scored) for entry in points.ok if entry.scored is not entry}
    # Scores on the same examples can be compared between models. Times cannot: a smaller model is less work.
    by_work = grouped(
        (entry.work._replace(model="") if entry.scores and LATENCY not in entry.figures else entry.work, entry)
        for entry in points.ok
        if id(entry) not in lenders
    )
    contests = []
    for rivals in by_work.values():
        if cards := list(_winners(points, rivals)):
            shared = [key for key in points.work_keys if key not in points.differing(rivals)]
            contests.append(Contest(points.label(rivals[0], shared), cards))
    cards = list(_best_batch(points))
    if contests:
        apart = "Only points that did the same work are compared: a smaller batch or prompt is not a better setting."
        return Answer(_headline(contests), apart * (len(by_work) > 1), contests, cards)
    remark = "No two of these points are known to have done the same work, so none is called a better setting."
    if len(timed := _ranked(LATENCY, points.ok)) < 2:
        return Answer(f"{units.counted(len(points.ok), 'point')} were measured", remark)
    ends = [("Shortest call", timed[0]), ("Longest call", timed[-1])]
    span = [_card(title, LATENCY, entry, points.label(entry)) for title, entry in ends]
    return Answer(f"One call takes from {span[0].figure} to {span[1].figure}", remark, cards=[*cards, *span])

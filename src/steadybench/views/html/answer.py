"""What the report opens with: the best points among those that did the same work, and what they cost."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from steadybench.analysis.rows import within_noise
from steadybench.views import units
from steadybench.views.html.entries import LATENCY, Entry, Points, figure_text, grouped, label_of
from steadybench.views.html.goals import SPEED, Goal, goals_for, memory_goal, memory_metric
from steadybench.views.notices import NOTES

_RATES = ("generate.throughput", "forward.throughput")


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


def _card(title: str, metric: str, entry: Entry, label: str) -> Card:
    doubts = [notice["code"] for notice in entry.row.warnings if notice["code"] not in NOTES]
    figure = figure_text(metric, entry.figures[metric])
    return Card(title, figure, label, entry.number, doubts=list(dict.fromkeys(doubts)))


def _winners(points: Points, rivals: list[Entry]) -> Iterator[Card]:
    keys = points.differing(rivals)
    rankings = [(goal, goal.ranked(rivals)) for goal in goals_for(rivals)]
    for goal, (best, second, *rest) in rankings:
        title = goal.title if goal is SPEED else f"{goal.title} · {label_of(goal.metric)}"
        card = _card(title, goal.metric, best, points.label(best, keys))
        card.claim, card.is_clear = goal.claim, not goal.is_noise(best, second)
        card.lead = f"{goal.gap(best, second)} {points.label(second, keys)}{', the next best' * bool(rest)}."
        if not card.is_clear:
            figure = figure_text(goal.metric, second.figures[goal.metric])
            more = sum(goal.is_noise(best, other) for other in rest) if goal is SPEED else 0
            card.lead = f"Cannot be told from {points.label(second, keys)} ({figure}){f' or {more} more' * bool(more)}."
        for other, (leader, *_) in rankings:
            if other.metric in best.figures and leader is not best and not other.is_noise(leader, best):
                card.costs.append(f"{other.gap(best, leader)} {points.label(leader, keys)}")
        yield card


def _best_batch(points: Points) -> Iterator[Card]:
    """A larger batch is more work for a call, but the rates of all batch sizes can be compared."""
    timed = [entry for entry in points.ok if LATENCY in entry.figures]
    families = grouped(timed, lambda entry: entry.work[:2]).values()
    for family in families if len(families) <= 3 else ():
        rate = next((name for name in _RATES if all(name in entry.figures for entry in family)), None)
        if not rate or len({entry.work.batch for entry in family}) < 2:
            continue
        best, second, *_ = sorted(family, key=lambda entry: -entry.figures[rate].value)
        card = _card("Highest throughput, at any batch size", rate, best, points.label(best))
        card.is_clear = not within_noise(*(e.figures[LATENCY].shared_by(e.work.batch) for e in (best, second)))
        next_best = f"{points.label(second)} ({figure_text(rate, second.figures[rate])})"
        card.lead = f"The next best is {next_best}." if card.is_clear else f"Cannot be told from {next_best}."
        goals: list[Goal] = [SPEED, *([memory_goal(name)] if (name := memory_metric(family)) else [])]
        for goal in goals:
            leader = goal.ranked(family)[0]
            if goal.metric in best.figures and leader is not best and not goal.is_noise(leader, best):
                card.costs.append(f"{goal.gap(best, leader)} {points.label(leader)}")
        yield card


def _alone(entry: Entry) -> Answer:
    wanted = [*entry.scores[:2], LATENCY, "generate.ttft", *_RATES, memory_metric([entry])]
    names = [name for name in wanted if name and name in entry.figures]
    cards = [Card(label_of(name), figure_text(name, entry.figures[name])) for name in names]
    for card, name in zip(cards, names, strict=True):
        figure = entry.figures[name]
        if figure.span and name in entry.scores:
            card.lead = f"95% interval: {' – '.join(units.figure(name, end) for end in figure.span)}"
        elif figure.span:
            card.lead = f"{'95% interval' if figure.trials else 'Most calls'}: {units.span(*figure.span, figure.unit)}"
    if LATENCY in entry.figures:
        return Answer(f"One call takes {figure_text(LATENCY, entry.figures[LATENCY])}", cards=cards)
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
        (entry for entry in points.ok if id(entry) not in lenders),
        lambda entry: entry.work._replace(model="") if entry.scores and LATENCY not in entry.figures else entry.work,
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
    if len(timed := SPEED.ranked(points.ok)) < 2:
        return Answer(f"{units.counted(len(points.ok), 'point')} were measured", remark)
    ends = [("Shortest call", timed[0]), ("Longest call", timed[-1])]
    span = [_card(title, LATENCY, entry, points.label(entry)) for title, entry in ends]
    return Answer(f"One call takes from {span[0].figure} to {span[1].figure}", remark, cards=[*cards, *span])

"""What a tune knows → its verdict, each point's standing, and the keys that mattered."""

import math

from steadybench.analysis import query, race
from steadybench.analysis.race import Gap
from steadybench.analysis.tuned import Best, Key, Tuning
from steadybench.core.metrics import definition
from steadybench.studies.tune.contest import Contest
from steadybench.studies.tune.goal import Goal
from steadybench.studies.tune.heats import CONFIRM
from steadybench.studies.tune.screen import Candidate


def _gain(metric: str, gap: Gap, sign: int) -> tuple[float, list[float] | None]:
    """How much better the leader is than the other; with a `sign` of -1, the other than the leader."""
    up = 1 if definition(metric).higher_is_better else -1
    value, *ends = (up * math.expm1(min(700, up * sign * each)) + 0.0 for each in gap[:3])
    return value, sorted(ends) if math.isfinite(gap.high) else None


def _key(name: str, best: Candidate, contest: Contest, gaps: dict[Candidate, Gap]) -> Key:
    """From the points that differ from the leader in this key alone. A key that a point lacks is no difference."""
    own, limit = best.choice.picks, contest.limit

    def differing(each: Candidate) -> list[str]:
        return [key for key, lines in each.choice.picks.items() if lines and own[key] and lines != own[key]]

    near = [each for each in contest.everyone.values() if differing(each) == [name]]
    measured = {each: gaps[each] for each in near if each in gaps}
    if worse := [each for each, gap in measured.items() if gap.low > 0 and gap.value > limit]:
        worst = max(worse, key=lambda each: gaps[each].value)
        gain = worst.standing.gain
        return Key(name, True) if gain is None else Key(name, True, worst.choice.picks[name], gain)
    if barred := [each for each in near if each not in gaps]:
        return Key(name, True, barred[0].choice.picks[name])
    same = all(gap.value <= limit and gap.high < 2 * limit for gap in measured.values())
    return Key(name, False if near and same else None)


def _name_the_best(answer: Tuning, contest: Contest, best: Candidate) -> None:
    named, reference = contest.named_reference, contest.reference
    gap = contest.gap(reference, best)
    is_fresh = contest.heats and contest.heats.standings[CONFIRM].heats(reference.name, best.name)
    if not (is_fresh or contest.is_exact or reference is best):
        gap = Gap(gap.value)
    answer.best = Best(overrides=best.standing.overrides, command=best.choice.point.command)
    answer.best.is_reference = reference is best
    if reference.value(contest.metric):  # there is no share of 0
        answer.best.gain, answer.best.interval = _gain(contest.metric, gap, 1)
    named.standing.value = named.value(contest.metric)
    answer.reference, answer.reference_is_config = named.standing, named is contest.config


def _doubts(answer: Tuning, contest: Contest, goal: Goal, best: Candidate | None) -> None:
    if best:
        for notice in (*best.entrant.experiment.notices, *best.result.trials[0]["ranks"][0]["warnings"]):
            answer.warn(notice["code"], notice["message"])
    for condition in goal.conditions:
        if not ((metric := query.metric_of(condition.key)) and metric.is_of_calls and condition.limit):
            continue
        if best and abs((best.value(condition.key) or 0) / condition.limit - 1) < 0.1:
            message = f"The leader's {condition.key} is within 10% of its bound, and a rerun may miss it."
            answer.warn("near_bound", f"{message} Tighten the bound to leave room.")
        if any(each.was_disturbed and not condition.holds(each.flat) for each in contest.everyone.values()):
            message = f"The machine was busy while some points missed the bound on {condition.key}."
            answer.warn("busy", f"{message} Stop other work, and tune into a new output_dir.")


def conclude(answer: Tuning, contest: Contest, goal: Goal) -> Candidate | None:
    """Fills the answer, and gives the leader."""
    everyone, heats, limit = list(contest.everyone.values()), contest.heats, contest.limit
    everyone.sort(key=lambda each: each.value(contest.metric) is None)  # a long table is cut at its end
    answer.objective, answer.heats = contest.metric, sum(heats.played.values()) if heats else 0
    answer.is_complete = contest.is_complete
    for each in everyone:
        each.standing.value = each.value(contest.metric)
    answer.points = [each.standing for each in everyone]
    left = [each for each in contest.finalists if each.is_eligible] or [e for e in contest.ranking if e.is_eligible]
    _doubts(answer, contest, goal, next(iter(left), None))
    if not left:
        answer.verdict = "undecided" if answer.interrupted else "none"
        return None
    best, *rivals = left
    gaps = {each: contest.gap(each, best) for each in everyone if each.is_eligible and each.itself.is_eligible}
    gaps |= {e: contest.gap(e, best) for e in everyone if e.standing.fate == "hopeless" and e.value(contest.metric)}
    is_confirmed = not heats or all(heats.standings[CONFIRM].heats(each.name, best.name) for each in rivals)
    if contest.is_complete and is_confirmed:
        answer.verdict = race.verdict(map(gaps.__getitem__, rivals), limit)
    if answer.verdict != "undecided":
        close = [each for each, gap in gaps.items() if each.itself in left and gap.value <= limit and each is not best]
        answer.tied = [each.standing.overrides for each in close]
        answer.verdict = "tie" if close else "winner"
    for each, gap in gaps.items():
        standing = each.standing
        if best.value(contest.metric) or not each.value(contest.metric):  # there is no share of 0
            standing.gain, standing.interval = _gain(contest.metric, gap, -1)
        standing.heats = sum(stage.heats(each.name) for stage in heats.standings.values()) if heats else 0
        if not (contest.is_exact or gap.heats or each is best):
            standing.interval = None
        if each.is_eligible and not each.twin_of:
            raced = "finalist" if each in contest.finalists else "raced"
            standing.fate = "leader" if each is best else raced if standing.heats else "screened"
    order = sorted(gaps, key=lambda each: (each is not best, gaps[each].value))
    answer.points = [each.standing for each in dict.fromkeys([*order, *everyone])]
    answer.keys = [_key(name, best, contest, gaps) for name, lines in best.choice.picks.items() if lines]
    _name_the_best(answer, contest, best)
    return best

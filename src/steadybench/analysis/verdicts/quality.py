"""Judges scores. Both sides met the same examples, so a loss is judged on the paired interval over those."""

import math

from steadybench.analysis.quality_difference import chances, paired
from steadybench.analysis.verdicts import rule
from steadybench.analysis.verdicts.criteria import DISTANCES, Criteria, why_unmeasured
from steadybench.analysis.verdicts.verdict import BASELINE, CANDIDATE, Comparison, Verdict
from steadybench.config.offer import DRIFT
from steadybench.core.metrics import SHARES, definition, is_score
from steadybench.core.result import Result

_FEWEST_EXAMPLES = 20  # for a pass; resampling fewer says little about those that were not scored


def _present(sides: dict[str, Result]) -> list[str]:
    return list(dict.fromkeys(name for result in sides.values() for name in result.metrics if is_score(name)))


def losses(criteria: Criteria, sides: dict[str, Result]) -> list[str]:
    """The scores whose loss is judged at this point."""
    if criteria.named:
        return [name for name in criteria.named if name in _present(sides)]
    return [name for name in _present(sides) if name not in (*DISTANCES, *criteria.bounds)]


def _start(point: str, name: str, threshold: float, sides: dict[str, Result]) -> Comparison:
    found = Comparison(point=point, metric=name, threshold=threshold, unit=definition(name).unit)
    found.baseline, found.candidate = sides[BASELINE].value(name), sides[CANDIDATE].value(name)
    found.count = sides[CANDIDATE].metrics.get(name, {}).get("count", 0)
    return found


def _bound(found: Comparison, bound: float, sides: dict[str, Result]) -> Comparison:
    found.bound, sign = bound, 1 if definition(found.metric).higher_is_better else -1
    if found.candidate is None:
        found.reason = why_unmeasured(found.metric, {CANDIDATE: sides[CANDIDATE].metrics})
        found.verdict = "regression" if found.metric in sides[CANDIDATE].metrics else "inconclusive"
    elif sign * found.candidate >= sign * bound or math.isclose(found.candidate, bound):
        found.verdict = "pass"
    else:
        found.verdict = "regression"
        if found.baseline is not None and sign * found.baseline < sign * bound:
            found.reason = f"The baseline misses the {'floor' if sign > 0 else 'ceiling'} too."
    return found


def _loss(found: Comparison, criteria: Criteria, sides: dict[str, Result], shares: int) -> Comparison:
    name, (old, new) = found.metric, sides.values()
    if found.baseline is None or found.candidate is None:
        found.reason = why_unmeasured(name, {side: result.metrics for side, result in sides.items()})
        if found.baseline is not None and name in new.metrics:  # it tried, and gave no score: NaN outputs, say
            found.verdict = "regression"
        return found
    size, sign = abs(found.baseline), -1 if definition(name).higher_is_better else 1
    found.allowed = allowed = criteria.points.get(name, found.threshold * size)
    try:
        # As for times, each end of the interval guards against its own mistake.
        alarm, passing = (paired(old, new, name, 1 - 2 * r) for r in (rule.FALSE_ALARM / shares, rule.FALSE_PASS))
    except ValueError as error:
        found.reason = str(error)
        return found
    low, high = min(sign * alarm.low, sign * alarm.high), max(sign * passing.low, sign * passing.high)
    harm = sign * alarm.change
    unseen = _unseen(old, name)
    resampled, high = high, max(high, min(harm + unseen, size) if name in SHARES else harm + unseen)
    found.verdict = rule.Estimate(harm, low, high).verdict(allowed) if allowed or high > 0 else "pass"
    if found.count < _FEWEST_EXAMPLES and found.verdict != "regression":
        found.verdict = "inconclusive"
    if size:
        found.threshold = allowed / size if name in criteria.points else found.threshold
        found.change, found.interval = alarm.change / size, sorted([sign * low / size, sign * high / size])
    elif found.verdict != "pass":
        found.reason = "The baseline is 0, so a share of it allows nothing. Give a --floor or a --ceiling instead."
    if found.verdict == "inconclusive" and not found.reason:
        advice = _advice(found, rule.Estimate(harm, low, resampled), unseen)
        found.reason = f"{found.count:,} examples cannot tell the change from the threshold. {advice}"
    return found


def _unseen(baseline: Result, name: str) -> float:
    """Resampling knows only the losses that the examples showed. This much could be lost and show in none."""
    answers = chances(baseline, name)
    return 0 if answers is None else 1 - math.pow(rule.FALSE_PASS, 1 / max(1, answers))


def _advice(found: Comparison, estimate: rule.Estimate, unseen: float) -> str:
    """An interval narrows with the root of the number of examples, and what is unseen with the number itself."""
    (harm, low, high), allowed = estimate, found.allowed or 0
    reach, room = (high - harm, allowed - harm) if harm <= allowed else (harm - low, harm)
    if reach >= 30 * room:
        return "Raise the threshold, or judge the score itself with --floor or --ceiling."
    needed = max(_FEWEST_EXAMPLES, found.count * max((reach / room) ** 2, -1.05 * math.log1p(-unseen) / room))
    source = " (see scenario.drift_data)" * (found.metric in DRIFT)
    return f"About {float(f'{needed:.2g}'):,.0f} would{source}; or judge the score itself with --floor or --ceiling."


def judge(verdict: Verdict, point: str, sides: dict[str, Result], criteria: Criteria, shares: int) -> None:
    """`shares` is the number of comparisons that share the command's rate of false alarms."""
    present = _present(sides)
    for name in losses(criteria, sides):
        found = _start(point, name, criteria.threshold_of(name), sides)
        verdict.comparisons.append(_loss(found, criteria, sides, shares))
    bounds = criteria.bounds.items()
    verdict.comparisons += [_bound(_start(point, name, 0, sides), at, sides) for name, at in bounds if name in present]
    for name in DISTANCES:
        if name in present and not criteria.named and name not in criteria.bounds:
            message = f"{name} is judged only on request: add --ceiling {name}=VALUE."
            verdict.remarks_on(point)("not_applicable", message)

"""A bisection: a gate of the two ends, a search of a pair or two for each commit, and a gate of what it finds.

OUTPUT_DIR/bisections/KEY/run.TIME.ID/bisection.json                the answer
                                      OLD-NEW-PURPOSE/verdict.json  a whole gate; `step.json` for one pair of the search
"""

import hashlib
import math
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from statistics import fmean, stdev

import msgspec

from steadybench.analysis.bisected import Bisection, Step, is_bad
from steadybench.analysis.verdicts import pairs
from steadybench.analysis.verdicts.criteria import Criteria
from steadybench.analysis.verdicts.verdict import BASELINE, CANDIDATE, Comparison, Verdict
from steadybench.config.custom import CustomConfig
from steadybench.core import git, store
from steadybench.core.errors import StoreError
from steadybench.core.metrics import definition, is_score
from steadybench.measure.session import Progress, Stage
from steadybench.studies.bench import Bench, Observer
from steadybench.studies.gate import Gate, Limits, Matchup
from steadybench.system import environment

_MOST = 0.7  # a commit with less than this share of the whole change is not its only cause
_CARES = (1, 4)  # of the first search, and of another if its commit is not confirmed
_ONE_PAIR = 1e-9  # a budget

Matchups = Callable[[str, str, Criteria], list[Matchup]]  # of every point, between two commits


class _Gate(Gate):
    """On the bisection's bench, and in its folder."""

    def __init__(self, matchups: list[Matchup], criteria: Criteria, limits: Limits, verdict: Verdict, home: Path):
        self._home = home
        super().__init__(matchups, criteria, limits, verdict)

    def _folder_of(self, matchup: Matchup) -> Path:
        return self._home / self._name

    def judge(self, bench: Bench) -> None:
        self._points(bench)


class _Bar(Observer):
    """One for the whole bisection, in place of each worker's steps."""

    def __init__(self, observer: Observer) -> None:
        self._observer, self.now = observer, Progress("gating the ends")

    def progress(self, event: Progress) -> None:
        self._observer.progress(event if event.stage in (Stage.DOWNLOADING, Stage.WAITING) else self.now)

    def tell(self, message: str) -> None:
        self._observer.tell(message)


class _Stop(Exception):
    """With the bisection's verdict."""


class Bisect:
    """Fills `answer` as it goes. With `resume`, it goes through the same steps and reads those that are stored."""

    def __init__(
        self, repository: Path, answer: Bisection, matchups: Matchups, criteria: Criteria, limits: Limits, resume: bool
    ) -> None:
        self.answer, self._repository, self._matchups = answer, repository, matchups
        self._criteria, self._limits = criteria, limits
        self._reading = ""  # typical or total, for the time of calls
        self._pairs: dict[tuple[str, str], list[tuple[float | None, bool]]] = {}  # each one's change, and if it is bad
        self.lacking = 0.0  # the seconds that the last gate would still have needed
        ends = matchups(answer.good, answer.bad, criteria)
        self.first = Gate(ends, criteria, limits, Verdict("", "")).first  # it refuses what a gate would
        model = self.first.model
        factory = (
            model.file.read_bytes() if isinstance(model, CustomConfig) and model.file and model.file.exists() else b""
        )
        points = [side.point() for matchup in ends for side in matchup.sides.values()]
        key = repr([points, criteria, limits.alternate, factory, environment.library_versions()])
        home = self.first.folder / "bisections" / hashlib.sha256(key.encode()).hexdigest()[:12]
        earlier = max(home.glob("run.*"), key=lambda path: path.stat().st_mtime, default=None)
        self.folder = earlier if resume and earlier else home / store.unused_name("run", time.time())

    def run(self, observer: Observer) -> None:
        """Stores the answer, which tells of an interrupt in place of the exception."""
        answer = self.answer
        store.check_writable(self.folder)
        self._bar = _Bar(observer)
        try:
            with Bench(self._bar) as self._bench:
                self._place(answer.good, answer.bad, self._ends())
        except _Stop as stop:
            answer.verdict = str(stop)
        except KeyboardInterrupt:
            answer.interrupted = True
        named = [answer.good, answer.bad, answer.first_bad, *answer.merges, *answer.suspects]
        for commit in filter(None, [*named, *(step.commit for step in answer.steps)]):
            answer.subjects[commit] = git.subject(self._repository, commit)
        store.write(self.folder / "bisection.json", store.encode(answer.to_dict()))

    def _gate(self, old: str, new: str, criteria: Criteria, purpose: str, limits: Limits | None = None) -> Verdict:
        """`limits` are those of a step. What failed or ended without a verdict is not kept for resuming."""
        home = self.folder / f"{old[:10]}-{new[:10]}-{purpose}"
        path = home / ("step.json" if limits else "verdict.json")
        try:
            with store.reading(path):
                verdict = msgspec.convert(store.parsed(path), Verdict)
            if not verdict.failures if limits else _is_clear(verdict):
                return verdict
        except StoreError:
            pass
        composed = self._matchups(old, new, self._criteria if self._criteria.costs else criteria)  # as the ends were
        matchups = [each for each in composed if self.answer.point in (None, each.label)]
        baseline, candidate = (f"{commit[:10]} {git.subject(self._repository, commit)}" for commit in (old, new))
        verdict = Verdict(baseline, candidate)
        _Gate(matchups, criteria, limits or self._limits, verdict, home).judge(self._bench)
        verdict.differences = [each for each in verdict.differences if each.key != "launcher.git_ref"]
        store.write(path, store.encode(verdict.to_dict()))
        if not limits:
            self.lacking = max((found.more_seconds or 0 for found in verdict.comparisons), default=0)
        return verdict

    def _ends(self) -> Verdict:
        """Chooses what to follow: the first metric that got worse, at the point where it did so most."""
        answer = self.answer
        ends = answer.ends = self._gate(answer.good, answer.bad, self._criteria, "ends")
        worse = [found for found in ends.comparisons if found.verdict == "regression"]
        if not worse:
            outcome = "refused" if ends.refused else "failed" if ends.failures else "undecided"
            raise _Stop("no_change" if ends.verdict == "pass" else outcome)
        self._chosen = chosen = max(
            (found for found in worse if found.metric == worse[0].metric), key=lambda found: abs(found.change or 0)
        )
        if chosen.bound is not None and chosen.candidate is not None and chosen.reason:
            answer.notes.append(
                f"GOOD does not keep the bound on {chosen.metric}. Give an older GOOD, or another bound."
            )
            raise _Stop("undecided")
        answer.point, answer.metric, self._reading = chosen.point, chosen.metric, next(iter(chosen.moved), "")
        answer.change = self._change(ends)
        self._judged = {found.metric for found in ends.comparisons if found.point == chosen.point}
        if others := dict.fromkeys(found.metric for found in worse if found.metric != chosen.metric):
            answer.notes.append(
                f"BAD is also worse in {', '.join(others)}. To follow one of those, name it in --metric."
            )
        if points := [found.point for found in worse if found.metric == chosen.metric and found is not chosen]:
            answer.notes.append(f"It followed {chosen.point}. {chosen.metric} is also worse at {'; '.join(points)}.")
        self._bar.tell(f"BAD is worse in {chosen.metric}{_by(answer.change)}.")
        return ends

    def _found(self, verdict: Verdict) -> Comparison | None:
        chosen = self._chosen
        wanted = chosen.point, chosen.metric, chosen.bound
        return next(
            (found for found in verdict.comparisons if (found.point, found.metric, found.bound) == wanted), None
        )

    def _change(self, verdict: Verdict) -> float | None:
        found = self._found(verdict)
        return found.readings.get(self._reading, found).change if found else None

    def _narrowed(self, whole: float | None) -> Criteria:
        """For the one metric. A commit is confirmed if it passes the threshold, or holds most of the `whole` change."""
        criteria, name = self._criteria, self._chosen.metric
        if self._chosen.bound is not None:
            return Criteria(named={name: criteria.threshold}, bounds={name: self._chosen.bound})
        if is_score(name):
            points = {name: criteria.points[name]} if name in criteria.points else {}
            return Criteria(named={name: criteria.threshold_of(name)}, points=points)
        limit = min(criteria.threshold_of(name), _MOST * abs(whole or math.inf))
        # A leak grows with the calls, so a meter reads what it read at the ends only after the same work.
        names = [cost for cost in criteria.costs if cost in self._judged] if definition(name).metered else [name]
        return Criteria(limit, dict.fromkeys(names, limit))

    def _noise(self, ends: Verdict, whole: float | None) -> float:
        """Of one pair, as a share of the whole change."""
        changes = []
        for place in ends.points if whole and not is_score(self._chosen.metric) else ():
            with suppress(StoreError), store.reading(folder := Path(place["folder"])):  # it only saves pairs
                for pair in pairs.read(folder) if place["point"] == self._chosen.point else ():
                    evidence = pairs.Evidence(place["point"], Criteria(named={self._chosen.metric: 1}))
                    evidence.add(pair)
                    changes.append(self._change(Verdict("", "", list(evidence.comparisons(0)))))
        known = [change for change in changes if change is not None]
        return stdev(known) / abs(whole) if whole and len(known) > 1 else 0

    def _places(self, good: str, commit: str, whole: float | None) -> list[float]:
        """Of each pair so far, from 0 to 1 over the `whole` change, which is another for each part of the range."""
        found = self._pairs.get((good, commit), ())
        return [change / whole if whole and change is not None else is_worse for change, is_worse in found]

    def _step(self, good: str, commit: str, whole: float | None, noise: float, care: int) -> str:
        steps = self.answer.steps
        if not (step := next((each for each in steps if (each.against, each.commit) == (good, commit)), None)):
            steps.append(step := Step(commit, good))
        places, exact = self._places(good, commit, whole), is_score(self._chosen.metric)
        limits = replace(self._limits, budget=_ONE_PAIR)
        while not step.reason and (bad := places[0] > 0.5 if exact and places else is_bad(places, noise, care)) is None:
            verdict = self._gate(good, commit, self._narrowed(whole), f"step{len(places) + 1}", limits)
            found, change = self._found(verdict), self._change(verdict)
            if failure := next((failure for failure in verdict.failures if failure.side == BASELINE), None):
                self.answer.notes.append(f"{good[:10]} ran before, and now fails: {failure.message}")
                raise _Stop("failed")
            if verdict.failures or not found or (change is None and found.verdict == "inconclusive"):
                causes = [failure.message for failure in verdict.failures if failure.side == CANDIDATE]
                step.reason = next(iter(causes), found and found.reason) or f"It has no {self._chosen.metric}."
            else:
                self._pairs.setdefault((good, commit), []).append((change, found.verdict == "regression"))
                places = self._places(good, commit, whole)
                step.pairs, step.change = len(places), whole and fmean(places) * whole
        step.outcome = "skipped" if step.reason else "bad" if bad else "good"
        self._bar.tell(f"{commit[:10]}: {step.outcome}{_by(step.change)}")
        return step.outcome

    def _search(self, line: list[str], whole: float | None, noise: float, care: int) -> tuple[int, int]:
        """The last good commit and the first bad one. Any between them do not run."""
        low, high = 0, len(line) - 1
        skipped: set[int] = set()
        while untried := [index for index in range(low + 1, high) if index not in skipped]:
            # Commits that do not run come in runs, so each one that is met doubles the distance to the next try.
            blocked = [index for index in skipped if low < index < high]
            reach = (2 ** len(blocked) - 1) * (-1) ** len(blocked) / 2
            middle = min(untried, key=lambda index: abs(index - (low + high) / 2 - reach))
            steps = math.log2(len(line) - 1)
            self._bar.now = Progress("bisecting", steps - math.log2(high - low), steps, f"{high - low} commits left")
            outcome = self._step(line[0], line[middle], whole, noise, care)
            if outcome == "skipped":
                skipped.add(middle)
            else:
                low, high = (low, middle) if outcome == "bad" else (middle, high)
        return low, high

    def _confirm(self, old: str, new: str, whole: float | None, purpose: str) -> tuple[Verdict, str]:
        self._bar.now = Progress("confirming", detail=f"{new[:10]} against {old[:10]}")
        verdict = self._gate(old, new, self._narrowed(whole), purpose)
        outcome = found.verdict if (found := self._found(verdict)) else "inconclusive"
        self._bar.tell(f"{new[:10]} against {old[:10]}: {outcome}{_by(self._change(verdict))}")
        return verdict, outcome

    def _place(self, good: str, bad: str, ends: Verdict) -> None:
        """`ends` has shown that `bad` is worse than `good`."""
        answer, line, whole = self.answer, git.line(self._repository, good, bad), self._change(ends)
        noise = self._noise(ends, whole)
        answer.suspects, tried = line[1:], None
        for care in _CARES:
            if (span := self._search(line, whole, noise, care)) == tried:
                break
            low, high = tried = span
            old, new = line[low], line[high]
            answer.confirmation, outcome = self._confirm(old, new, whole, "confirmation")
            answer.own_change = own = self._change(answer.confirmation)
            if outcome == "regression":
                break
        if outcome == "inconclusive":
            answer.suspects = line[low + 1 : high + 1]
            raise _Stop("undecided")
        if outcome != "regression":
            answer.suspects = self._slope(line, whole)
            raise _Stop("spread")
        if whole and own and self._others(line, low, high, whole, own):
            return None
        answer.suspects = line[low + 1 : high + 1]
        if high > low + 1:
            raise _Stop("skipped")
        return self._enter(old, new, whole)

    def _others(self, line: list[str], low: int, high: int, whole: float, own: float) -> bool:
        """Tells of the causes beside the confirmed one. True if an earlier one has become the answer."""
        answer, (good, old, new, bad) = self.answer, (line[index] for index in (0, low, high, -1))
        holds_most, several = own / whole >= _MOST, "The change is spread over several commits"
        if holds_most and abs(whole - own) <= self._chosen.threshold:
            return False
        if low and (earlier := self._confirm(good, old, whole, "earlier"))[1] == "regression":
            confirmation, notes, merges = answer.confirmation, [*answer.notes], [*answer.merges]
            answer.notes.append(f"{several}. {new[:10]} adds {own:+.1%} later on.")
            try:
                self._place(good, old, earlier[0])
                return True
            except _Stop:
                if not holds_most:
                    raise
            more = _by(self._change(earlier[0]))
            notes.append(f"{several}. Those up to {old[:10]} add more{more}, which cannot be placed.")
            answer.confirmation, answer.own_change, answer.notes, answer.merges = confirmation, own, notes, merges
        elif not holds_most or (
            new != bad and own / whole < 1 and self._confirm(new, bad, whole, "later")[1] == "regression"
        ):
            rest = f" For the rest, bisect {new[:10]} {bad[:10]}." if new != bad else ""
            answer.notes.append(f"{several}: {new[:10]} holds {own:+.1%} of {whole:+.1%}.{rest}")
        return False

    def _enter(self, old: str, new: str, whole: float | None) -> None:
        """A merge is to blame itself only if no branch that it brought in is worse than where that branched off."""
        answer = self.answer
        for tip in git.parents(self._repository, new):
            if (fork := git.fork_point(self._repository, old, tip)) in (None, tip):
                continue
            assert fork
            branch, outcome = self._confirm(fork, tip, whole, "branch")
            if outcome == "regression":
                answer.merges.append(new)
                return self._place(fork, tip, branch)
            if outcome == "inconclusive":
                why = "does not run at both ends" if branch.failures else "could not be judged within --budget"
                answer.notes.append(f"The merge {new[:10]} brought it in. Its branch, {fork[:10]}..{tip[:10]}, {why}.")
                raise _Stop("undecided")
            answer.notes.append(f"The branch that it merges, {fork[:10]}..{tip[:10]}, is no worse by itself.")
        answer.verdict, answer.first_bad, answer.suspects = "found", new, []
        return None

    def _slope(self, line: list[str], whole: float | None) -> list[str]:
        """The commits from the last that was clearly like GOOD to the first that was clearly like BAD."""
        places = {n: fmean(found) for n, commit in enumerate(line) if (found := self._places(line[0], commit, whole))}
        high = min((index for index, place in places.items() if place > 0.9), default=len(line) - 1)
        low = max((index for index, place in places.items() if place < 0.1 and index < high), default=0)
        return line[low + 1 : high + 1]


def _is_clear(verdict: Verdict) -> bool:
    return verdict.verdict == "pass" or any(found.verdict == "regression" for found in verdict.comparisons)


def _by(change: float | None) -> str:
    return "" if change is None else f" ({change:+.1%})"

"""A gate: for each point, pairs are added until the verdict is clear or the budget ends."""

import math
import os
import time
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from steadybench.analysis.assemble import assemble
from steadybench.analysis.verdicts import pairs, quality
from steadybench.analysis.verdicts.contrast import contrast, output_difference
from steadybench.analysis.verdicts.criteria import Criteria, what_gives
from steadybench.analysis.verdicts.pairs import Evidence
from steadybench.analysis.verdicts.verdict import CANDIDATE, SIDES, Failure, Verdict
from steadybench.config.experiment import Experiment
from steadybench.config.launcher import ProcessConfig
from steadybench.config.offer import offer_of
from steadybench.config.schema import not_applicable
from steadybench.core import redact, store
from steadybench.core.errors import ConfigError, Unsupported
from steadybench.core.metrics import definition
from steadybench.core.result import Notice, Rank, Result
from steadybench.measure.session import Progress
from steadybench.studies.bench import Bench, Entrant, EntrantFailure, Observer
from steadybench.studies.match import Match, trial_of


class Matchup:
    def __init__(self, label: str, sides: dict[str, Experiment]) -> None:
        self.label, self.sides = label, sides
        self.offers = {name: offer_of(side.scenario, side) for name, side in sides.items()}
        self.scored_by = max(offer.scored_by for offer in self.offers.values())
        self.stand_in = any(offer.stand_in for offer in self.offers.values())


def _check(matchups: Sequence[Matchup], criteria: Criteria) -> None:
    """Before any point runs. Raises ConfigError."""
    for matchup in matchups:
        for side in matchup.sides.values():
            if not isinstance(side.launcher, ProcessConfig):
                raise Unsupported(
                    f"A gate needs fresh processes, which launcher={side.launcher.name} cannot give. "
                    "Use launcher=process."
                )
            if side.launcher.spans_nodes:
                raise Unsupported("A gate runs both sides on one machine. Set launcher.min_nodes and max_nodes to 1.")
        if len({(offer.stand_in, offer.trains, offer.method == "serve") for offer in matchup.offers.values()}) > 1:
            scenarios = " on both sides, or ".join(f"scenario={side.scenario.name}" for side in matchup.sides.values())
            raise Unsupported(f"A gate needs {scenarios} on both.")
    refusals = [[f"The {name}: {s.refusal}" for name, s in m.sides.items() if s.refusal] for m in matchups]
    if all(refusals):
        raise Unsupported(refusals[0][0])
    offers = [offer for matchup in matchups for offer in matchup.offers.values()]
    for name in criteria.scores:
        if not any(name in offer.scores for offer in offers):
            raise ConfigError(f"{name} needs {what_gives(name)}. Set that, or leave the score out.")
    for name in criteria.costs:
        metric = definition(name)
        if name.startswith("efficiency.") and not any(offer.method and offer.work for offer in offers):
            raise ConfigError(f"--metric {name} needs scenario.latency and scenario.efficiency. Set both to true.")
        if all(lacking := [offer.lacks(metric) for offer in offers]):
            raise ConfigError(f"--metric {name} needs {lacking[0]}. Set it, or leave the metric out.")
        if metric.method and not any(offer.method == metric.method for offer in offers):
            raise ConfigError(
                f"--metric {name} needs scenario.method={metric.method} and scenario.latency=true. Set those, or "
                "gate both kinds of call with -m scenario.method=forward,generate."
            )
        if metric.metered and not any(offer.memory for offer in offers):
            raise ConfigError(f"--metric {name} needs scenario.memory=true. Set it, or leave the metric out.")


def _notices(experiment: Experiment) -> Iterator[Notice]:
    yield from experiment.notices
    for key in experiment.scenario.changed():
        if key in ("trials", "iterations", "requests", "duration"):
            yield not_applicable(f"scenario.{key}", "a gate measures until its verdict is clear or --budget ends")
        if key == "profile":
            yield not_applicable("scenario.profile", "a gate takes no profile; an ordinary run does")
    if experiment.resume:
        yield not_applicable("resume", "a gate always measures afresh")
    for entry in (experiment.launcher.env.get("PYTHONPATH") or "").split(os.pathsep):
        if entry and not os.path.exists(entry):
            message = f"{entry} in launcher.env.PYTHONPATH does not exist, so no code came from it. Check the path."
            yield Notice(code="missing_path", message=message)


@dataclass
class Limits:
    budget: float = 300  # seconds a point
    hang_after: float = 60
    alternate: bool = False

    def __post_init__(self) -> None:
        for flag, seconds in (("--budget", self.budget), ("--hang-after", self.hang_after)):
            if not (isinstance(seconds, int | float) and 0 < seconds < math.inf):
                raise ConfigError(f"{flag} {seconds} is not valid. Give a number of seconds above 0.")


class Gate:
    """Fills `verdict` as it goes, so that whatever ends it, what has been found can be reported."""

    def __init__(self, matchups: Sequence[Matchup], criteria: Criteria, limits: Limits, verdict: Verdict) -> None:
        _check(matchups, criteria)
        self.matchups, self.criteria, self.limits, self.verdict = matchups, criteria, limits, verdict
        self._name = f"{time.strftime('%Y%m%dT%H%M%SZ', time.gmtime())}-{uuid.uuid4().hex[:6]}"
        self.folder = self._folder_of(matchups[0])
        self.first = matchups[0].sides[CANDIDATE]  # it says where the gate's own output goes

    def _folder_of(self, matchup: Matchup) -> Path:
        return matchup.sides[CANDIDATE].folder / "gates" / self._name

    def run(self, observer: Observer) -> None:
        """Stores the verdict, which tells of an interrupt in place of the exception."""
        for folder in dict.fromkeys(matchup.sides[CANDIDATE].folder for matchup in self.matchups):
            store.check_writable(folder)
        try:
            with Bench(observer) as bench:
                self._points(bench)
        except KeyboardInterrupt:
            self.verdict.interrupted = True
        store.write(self.folder / "verdict.json", store.encode(self.verdict.to_dict()))

    def _points(self, bench: Bench) -> None:
        for number, matchup in enumerate(self.matchups, 1):
            if len(self.matchups) > 1:
                bench.observer.tell(f"[{number}/{len(self.matchups)}] {matchup.label}")
            folder = self._folder_of(matchup) / f"{number}-{matchup.sides[CANDIDATE].point()}"
            with store.writing(folder):
                folder.mkdir(parents=True)
            refusals = {side: found.refusal for side, found in matchup.sides.items() if found.refusal}
            self.verdict.failures += [Failure(matchup.label, s, "unsupported", why) for s, why in refusals.items()]
            if not refusals:
                with bench.holding(matchup.sides[CANDIDATE]):
                    _Point(self, matchup, folder, bench).judge(len(self.matchups))
        self.verdict.account_for(self.criteria)
        failed = {(failure.side, failure.status) for failure in self.verdict.failures}
        self.verdict.refused = not self.verdict.comparisons and failed == {(side, "unsupported") for side in SIDES}


class _Point:
    def __init__(self, gate: Gate, matchup: Matchup, folder: Path, bench: Bench) -> None:
        self._matchup, self._label, self._folder, self._bench = matchup, matchup.label, folder, bench
        self._criteria, self._limits, self._verdict = gate.criteria, gate.limits, gate.verdict
        self._remark = gate.verdict.remarks_on(matchup.label)
        self._place = {"point": matchup.label, "folder": str(folder), "pairs": 0, "seconds": 0}
        gate.verdict.points.append(self._place)

    def judge(self, points: int) -> None:
        criteria, matchup = self._criteria, self._matchup
        scored = bool(matchup.scored_by and (criteria.scores or not criteria.named))
        played = bool(criteria.costs) or not (criteria.named or matchup.stand_in)
        shares = points * max(1, scored + played)  # scores and costs each get half of a point's share
        if matchup.scored_by and not scored:
            self._remark("not_applicable", f"{matchup.scored_by} was not judged: --metric names no score.")
        if not (played or criteria.named):
            self._remark("not_applicable", "Only scores were judged. For both, name a score and a time in --metric.")
        if scored:
            if len(results := self._score()) < len(SIDES):
                return
            self._pass_on_warnings({side: result.trials[0]["ranks"] for side, result in results.items()})
            judged = max(1, len(quality.losses(criteria, results)))
            quality.judge(self._verdict, self._label, results, criteria, shares * judged)
            if not played:
                contrast(self._verdict, self._label, *results.values())
        if played:
            self._play(Evidence(self._label, criteria, shares))

    def _entrant(self, side: str, experiment: Experiment) -> Entrant:
        return Entrant(experiment, self._folder / f"{side}.log", side, self._limits.hang_after)

    def _fail(self, entrant: Entrant, status: str, cause: object) -> None:
        message = redact.scrub(f"{cause} (Log: {entrant.log})")
        self._verdict.failures.append(Failure(self._label, entrant.name, status, message))

    def _score(self) -> dict[str, Result]:
        """A score repeats, so one trial of each side is enough."""
        results = {}
        for side, experiment in self._matchup.sides.items():
            trial = self._bench.measure(entrant := self._entrant(side, experiment), scores_only=True)
            if trial["status"] == "ok":
                results[side] = assemble(experiment, [], [trial])
                store.write(self._folder / f"{side}.json", store.encode(results[side].to_dict()))
            else:
                self._fail(entrant, trial["status"], trial["error"])
        return results

    def _play(self, evidence: Evidence) -> None:
        offers, budget = self._matchup.offers, self._limits.budget
        entrants = [self._entrant(side, offer.in_turns) for side, offer in offers.items()]
        named = [definition(name) for name in self._criteria.costs]
        work = any(metric.name.startswith("efficiency.") for metric in named)
        of_calls = not named or any(metric.needs_calls for metric in named)
        timed = of_calls and all(offer.method for offer in offers.values())
        first_tokens = timed and (not named or "generate.ttft" in self._criteria.costs)
        needs = pairs.Needs(timed, first_tokens, not named or any(metric.metered for metric in named))
        match = Match(self._bench, entrants, work=work)
        if self._limits.alternate:
            match.alternate("--alternate was given")
        seconds: list[float] = []  # of each pair, without what only the first one pays
        pair_seconds = 0.0
        try:
            while not seconds or (not evidence.is_enough() and sum(seconds) + pair_seconds <= budget):
                started = time.monotonic()
                pair = match.play(evidence.needs() if seconds else needs)
                took = time.monotonic() - started  # with an attempt that did not fit, which made the first start
                pairs.save(self._folder, len(seconds) + 1, pair)
                evidence.add(pair)
                self._pass_on_warnings({side: pair["sides"][side]["ranks"] for side in SIDES})
                if not seconds:
                    self._contrast(pair, entrants)
                seconds.append(took - (0 if seconds else sum(each.first_start for each in entrants)))
                pair_seconds = median(seconds[1:] or seconds)
                detail = f"pair {len(seconds)}, {sum(seconds):.0f} s of at most {budget:g} s"
                self._bench.observer.progress(Progress("measuring pairs", sum(seconds), budget, detail))
        except EntrantFailure as failure:
            # The sides start in random order, so one that has not run is tried too. The blame must not fall by chance.
            for entrant in entrants:
                if found := failure if entrant is failure.entrant else self._try_alone(entrant):
                    self._fail(entrant, found.status, found)
        finally:
            self._verdict.comparisons += evidence.comparisons(pair_seconds)
            self._place |= {"pairs": len(seconds), "seconds": sum(seconds)}
            for notice in match.notices:
                self._remark(notice["code"], notice["message"])

    def _try_alone(self, entrant: Entrant) -> EntrantFailure | None:
        try:
            with self._bench.heat([] if entrant.first_start else [entrant], timed=False):
                return None
        except EntrantFailure as failure:
            return failure

    def _pass_on_warnings(self, ranks: dict[str, list[Rank]]) -> None:
        found = {
            side: [*_notices(experiment), *(notice for rank in ranks[side] for notice in rank["warnings"])]
            for side, experiment in self._matchup.sides.items()
        }
        for side in SIDES:
            for notice in found[side]:
                shared = all(notice in others for others in found.values())
                self._remark(notice["code"], notice["message"] if shared else f"The {side}: {notice['message']}")

    def _contrast(self, pair: pairs.Pair, entrants: list[Entrant]) -> None:
        old, new = (assemble(entrant.experiment, [], [trial_of(pair, entrant.name)]) for entrant in entrants)
        contrast(self._verdict, self._label, old, new)
        if self._matchup.stand_in:
            shapes = ", ".join(f"{key} {size}" for key, size in new.effective["input_shapes"].items() if size)
            self._remark("random_inputs", f"Times and memory are of forward calls on random inputs ({shapes}).")
        if old.settings == new.settings:
            message = "Both sides have the same settings, so this gate shows only the machine's noise."
            self._remark("same_sides", message)
        outputs = [output for side in SIDES if (output := pair["sides"][side].get("output"))]
        comparable = len(outputs) == 2 and old.effective.get("random_weights") == new.effective.get("random_weights")
        if comparable and (how := output_difference(*outputs)):
            message = f"The two sides produced different outputs: {how}. Check that the candidate is still correct."
            self._remark("different_outputs", message)

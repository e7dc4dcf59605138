"""A gate: for each point, pairs are added until the verdict is clear or the budget ends."""

import math
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

from steadybench.analysis.assemble import assemble
from steadybench.analysis.verdicts import pairs, quality
from steadybench.analysis.verdicts.contrast import contrast, output_difference
from steadybench.analysis.verdicts.criteria import Criteria
from steadybench.analysis.verdicts.evidence import Evidence
from steadybench.analysis.verdicts.verdict import BASELINE, CANDIDATE, SIDES, Failure, Verdict
from steadybench.config.experiment import Experiment
from steadybench.core import redact, store
from steadybench.core.errors import ConfigError
from steadybench.core.files import write_atomically
from steadybench.core.metrics import definition
from steadybench.core.result import Notice, Rank, Result
from steadybench.measure.session import Progress
from steadybench.studies.bench.bench import Bench, Observer
from steadybench.studies.bench.match import Match
from steadybench.studies.bench.player import Entrant, EntrantFailure
from steadybench.studies.gate.sides import Matchup, notices


@dataclass
class Limits:
    budget: float = 300  # seconds a point
    hang_after: float = 60
    alternate: bool = False

    def __post_init__(self) -> None:
        for flag, seconds in (("--budget", self.budget), ("--hang-after", self.hang_after)):
            if not (isinstance(seconds, int | float) and 0 < seconds < math.inf):
                raise ConfigError(f"{flag} {seconds} is not valid. Give a number of seconds above 0.")


def _write(path: Path, data: object) -> None:
    encoded = store.encode(data)
    with store.writing(path, rescue=encoded):
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, encoded)


def _with_other_side(failure: EntrantFailure, entrants: list[Entrant], bench: Bench) -> Iterator[EntrantFailure]:
    """The sides start in random order, so one that has not run yet is tried too. The blame must not fall by chance."""
    for entrant in entrants:
        if entrant is failure.entrant:
            yield failure
        elif not entrant.first_start:
            try:
                with bench.heat([entrant], timed=False):
                    pass
            except EntrantFailure as other:
                yield other


class Gate:
    """Fills `verdict` as it goes, so that whatever ends it, what has been found can be reported."""

    def __init__(self, matchups: Sequence[Matchup], criteria: Criteria, limits: Limits, verdict: Verdict) -> None:
        self._matchups, self._criteria, self._limits, self.verdict = matchups, criteria, limits, verdict
        self._name = f"{time.strftime('%Y%m%dT%H%M%SZ', time.gmtime())}-{uuid.uuid4().hex[:6]}"
        self.folder = self._folder_of(matchups[0])
        self.first = matchups[0].sides[CANDIDATE]  # it says where the gate's own output goes

    def _folder_of(self, matchup: Matchup) -> Path:
        return matchup.sides[CANDIDATE].folder / "gates" / self._name

    def run(self, observer: Observer) -> None:
        """Stores the verdict, which tells of an interrupt in place of the exception."""
        for folder in dict.fromkeys(matchup.sides[CANDIDATE].folder for matchup in self._matchups):
            store.check_writable(folder)
        try:
            with Bench(observer) as bench:
                self._points(bench)
        except KeyboardInterrupt:
            self.verdict.interrupted = True
        _write(self.folder / "verdict.json", self.verdict.to_dict())

    def _points(self, bench: Bench) -> None:
        for number, matchup in enumerate(self._matchups, 1):
            if len(self._matchups) > 1:
                bench.observer.tell(f"[{number}/{len(self._matchups)}] {matchup.label}")
            folder = self._folder_of(matchup) / f"{number}-{matchup.sides[CANDIDATE].point()}"
            with store.writing(folder):
                folder.mkdir(parents=True)
            refusals = {side: found.refusal for side, found in matchup.sides.items() if found.refusal}
            self.verdict.failures += [Failure(matchup.label, s, "unsupported", why) for s, why in refusals.items()]
            if not refusals:
                with bench.holding(matchup.sides[CANDIDATE]):
                    self._point(matchup, folder, bench)
        self.verdict.account_for(self._criteria)
        failed = {(failure.side, failure.status) for failure in self.verdict.failures}
        self.verdict.refused = not self.verdict.comparisons and failed == {(side, "unsupported") for side in SIDES}

    def _point(self, matchup: Matchup, folder: Path, bench: Bench) -> None:
        def entrants(sides: dict[str, Experiment]) -> list[Entrant]:
            return [Entrant(sides[side], folder / f"{side}.log", side, self._limits.hang_after) for side in SIDES]

        criteria = self._criteria
        scored = bool(matchup.scored_by and (criteria.scores or not criteria.named))
        played = bool(criteria.costs) or not (criteria.named or matchup.stand_in)
        shares = len(self._matchups) * max(1, scored + played)  # scores and costs each get half of a point's share
        place: dict[str, Any] = {"point": matchup.label, "folder": str(folder), "pairs": 0, "seconds": 0}
        self.verdict.points.append(place)
        if matchup.scored_by and not scored:
            remark = self.verdict.remarks_on(matchup.label)
            remark("not_applicable", f"{matchup.scored_by} was not judged: --metric names no score.")
        if scored:
            if not (results := self._score(matchup, folder, entrants(matchup.sides), bench)):
                return
            judged = max(1, len(quality.losses(criteria, results)))
            quality.judge(self.verdict, matchup.label, results, criteria, shares * judged)
            if not played:
                contrast(self.verdict, matchup.label, *(vars(result) for result in results.values()))
        if played:
            in_turns = entrants({side: offer.in_turns for side, offer in matchup.offers.items()})
            self._play(matchup, place, in_turns, Evidence(matchup.label, criteria, shares), bench)

    def _fail(self, matchup: Matchup, entrant: Entrant, status: str, cause: object) -> None:
        message = redact.scrub(f"{cause} (Log: {entrant.log})")
        self.verdict.failures.append(Failure(matchup.label, entrant.name, status, message))

    def _score(self, matchup: Matchup, folder: Path, entrants: list[Entrant], bench: Bench) -> dict[str, Result] | None:
        """A score repeats, so one trial of each side is enough."""
        results = {}
        for entrant in entrants:
            side, trial = entrant.name, bench.measure(entrant, scores_only=True)
            if trial["status"] != "ok":
                self._fail(matchup, entrant, trial["status"], trial["error"])
                continue
            results[side] = assemble(entrant.experiment, [], [trial])
            _write(folder / f"{side}.json", results[side].to_dict())
        if len(results) < len(entrants):
            return None
        self._pass_on_warnings(matchup, {side: result.trials[0]["ranks"] for side, result in results.items()})
        return results

    def _play(
        self, matchup: Matchup, place: dict[str, Any], entrants: list[Entrant], evidence: Evidence, bench: Bench
    ) -> None:
        limits, remark = self._limits, self.verdict.remarks_on(matchup.label)
        named = [definition(name) for name in self._criteria.costs]
        work = any(metric.name.startswith("efficiency.") for metric in named)
        timed = all(offer.method for offer in matchup.offers.values()) and (
            not named or work or any(m.method for m in named)
        )
        memory = not named or any(metric.unit == "B" for metric in named)
        match = Match(bench, entrants, remark, timed=timed, memory=memory, work=work)
        if limits.alternate:
            match.alternate("--alternate was given")
        seconds: list[float] = []  # of each pair, without what only the first one pays
        pair_seconds = 0.0
        try:
            while not seconds or (not evidence.is_enough() and sum(seconds) + pair_seconds <= limits.budget):
                pair = match.play()
                pairs.save(Path(place["folder"]), len(seconds) + 1, pair)
                evidence.add(pair)
                self._pass_on_warnings(matchup, {side: pair["sides"][side]["ranks"] for side in SIDES})
                if not seconds:
                    self._contrast(matchup, pair, remark)
                seconds.append(pair["seconds"] - (0 if seconds else sum(each.first_start for each in entrants)))
                pair_seconds = median(seconds[1:] or seconds)
                detail = f"pair {len(seconds)}, {sum(seconds):.0f} s of at most {limits.budget:g} s"
                bench.observer.progress(Progress("measuring pairs", sum(seconds), limits.budget, detail))
        except EntrantFailure as failure:
            for found in _with_other_side(failure, entrants, bench):
                self._fail(matchup, found.entrant, found.status, found)
        finally:
            self.verdict.comparisons += evidence.comparisons(pair_seconds)
            place |= {"pairs": len(seconds), "seconds": sum(seconds)}

    def _pass_on_warnings(self, matchup: Matchup, ranks: dict[str, list[Rank]]) -> None:
        remark = self.verdict.remarks_on(matchup.label)
        found: dict[str, list[Notice]] = {
            side: [*notices(experiment), *(n for rank in ranks[side] for n in rank["warnings"])]
            for side, experiment in matchup.sides.items()
        }
        for side in SIDES:
            for notice in found[side]:
                shared = all(notice in others for others in found.values())
                remark(notice["code"], notice["message"] if shared else f"The {side}: {notice['message']}")

    def _contrast(self, matchup: Matchup, pair: pairs.Pair, remark: Callable[[str, str], None]) -> None:
        old, new = pair["sides"][BASELINE], pair["sides"][CANDIDATE]
        facts: list[dict[str, Any]] = [
            {**side["ranks"][0], "settings": side["settings"], "effective": side["ranks"][0]["effective"] | start}
            for side in (old, new)
            for start in [{"start_method": side["start_method"]}]
        ]
        contrast(self.verdict, matchup.label, *facts)
        if matchup.stand_in:
            shapes = ", ".join(f"{key} {size}" for key, size in facts[1]["effective"]["input_shapes"].items() if size)
            remark("random_inputs", f"Times and memory are of forward calls on random inputs ({shapes}).")
        if old["settings"] == new["settings"]:
            remark("same_sides", "Both sides have the same settings, so this gate shows only the machine's noise.")
        comparable = (
            "output" in old and "output" in new and len({f["effective"].get("random_weights") for f in facts}) == 1
        )
        if comparable and (how := output_difference(old["output"], new["output"])):
            remark(
                "different_outputs",
                f"The two sides produced different outputs: {how}. Check that the candidate is still correct.",
            )

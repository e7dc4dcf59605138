"""The same entrants, heat after heat. Where they cannot be alive at once, whole processes alternate instead."""

import math
import random
import time
from collections import Counter
from collections.abc import Sequence
from functools import partial
from itertools import chain
from statistics import fmean

from steadybench.analysis.assemble import timestamp
from steadybench.analysis.verdicts.pairs import FEWEST_CALLS, SCHEMA_VERSION, Pair
from steadybench.config.backend import STRATEGIES
from steadybench.config.experiment import Experiment
from steadybench.config.launcher import ProcessConfig
from steadybench.core import redact
from steadybench.core.result import Notice, Trial
from steadybench.launchers.interpreter import devices_of
from steadybench.studies.bench import BUSY_CORES, Bench, Entrant, EntrantFailure, Player
from steadybench.system import gpus

MOST_TURNS = 20
_TURN_SECONDS = 3.0  # of all the turns of a pair, unless its workers took longer than this to start
_SHORTEST_STINT = 0.25  # seconds; the cold calls after a switch must be few among a turn's


def burst_for(call_seconds: float) -> int:
    """Enough calls to outlast the cold caches after a switch."""
    return 3 if call_seconds < 0.1 else 2 if call_seconds < 1 else 1


def schedule(call_seconds: float, start_seconds: float) -> tuple[int, int]:
    """The calls in a burst, and an even number of turns."""
    burst = burst_for(call_seconds)
    affordable = max(_TURN_SECONDS, start_seconds) / (2 * burst * call_seconds)
    return burst, min(MOST_TURNS, 2 * max(math.ceil(FEWEST_CALLS / burst / 2), round(affordable / 2)))


def why_apart(experiments: Sequence[Experiment]) -> str:
    """A GPU may admit no second worker, and some options would react to one."""
    devices = [devices_of(experiment) for experiment in experiments]
    if gpus.is_exclusive([device for device, users in Counter(chain(*devices)).items() if users > 1]):
        return "the GPU is in exclusive mode, which admits one process at a time"
    for experiment, own in zip(experiments, devices, strict=True):
        if own == ["cpu"]:
            continue
        if isinstance(experiment.launcher, ProcessConfig) and experiment.launcher.device_isolation:
            return "launcher.device_isolation allows no second process on the GPU"
        if experiment.backend.placement in STRATEGIES:
            return "backend.device_map would place the second model by the memory that the first left"
    return ""


def trial_of(pair: Pair, name: str) -> Trial:
    """One entrant's part of a pair."""
    side, at, seconds = pair["sides"][name], pair["started_at"], pair["seconds"]
    return Trial(
        status="ok", error=None, started_at=at, seconds=seconds, start_method=side["start_method"], ranks=side["ranks"]
    )


class Match:
    """Turns are bursts of equal calls; or, with `seconds`, stints of equal time that give each entrant that in all."""

    def __init__(
        self,
        bench: Bench,
        entrants: Sequence[Entrant],
        *,
        timed: bool = True,
        memory: bool = True,
        work: bool = False,
        seconds: float | None = None,
    ) -> None:
        self._heat = partial(bench.heat, memory=memory, timed=timed)
        self._order, self._timed, self._seconds = list(entrants), timed, seconds
        self.notices: list[Notice] = []
        self._work, self._apart = work, False
        self._played = self._turns = 0
        if why := why_apart([entrant.experiment for entrant in entrants]):
            self.alternate(why)

    def alternate(self, why: str) -> None:
        if not self._apart:
            message = (
                f"Whole processes alternated instead of taking turns, because {why}. The machine's drift then widens "
                "the interval, and a verdict on time needs many more pairs."
            )
            self.notices.append(Notice(code="alternating", message=message))
        self._apart = True

    def play(self) -> Pair:
        """Raises EntrantFailure."""
        # Each two heats have both orders, so that starting first cannot favour an entrant for long.
        order = self._order
        self._order = order[::-1] if self._played % 2 else random.Random().sample(order, len(order))
        try:
            pair = self._pair(self._apart)
        except EntrantFailure as failure:
            if failure.status == "out_of_memory" and not self._apart:
                why = "both sides do not fit in memory at once"
            elif failure.status == "error" and failure.crowded and not self._played:  # a device, a port or a lock
                cause = redact.scrub(str(failure)).rstrip(".")
                why = f"the {failure.entrant.name} starts alone, but failed beside the other side ({cause})"
            else:
                raise
            self._order = list(dict.fromkeys([failure.entrant, *self._order]))
            pair = self._pair(apart=True)  # if one fails even alone, this raises
            self.alternate(why)
        self._played += 1
        return pair

    def _pair(self, apart: bool) -> Pair:
        started = time.monotonic()
        pair = Pair(
            schema_version=SCHEMA_VERSION,
            started_at=timestamp(),
            seconds=0,
            mode="alternating",
            burst=0,
            started_first=self._order[0].name,
            first_in_turn=[],
            sides={},
        )
        for entrants in [[entrant] for entrant in self._order] if apart else [self._order]:
            with self._heat(entrants) as heat:
                if not pair["burst"]:
                    pair["burst"], self._turns = self._schedule(list(heat.players.values()))
                orders = heat.orders(self._turns if self._timed else 0)
                for turn, order in enumerate(orders, 1):
                    heat.turn(order, partial(self._turn, burst=pair["burst"], done=turn / len(orders)))
                pair["sides"] |= {each.name: heat.leave(each, not self._played, self._work) for each in entrants}
        if not apart:
            pair["mode"], pair["first_in_turn"] = "paused" if heat.pausing else "turns", [o[0].name for o in orders]
            self._name_the_busy()
        pair["seconds"] = time.monotonic() - started
        return pair

    def _schedule(self, players: Sequence[Player]) -> tuple[int, int]:
        calls = [player.call_seconds for player in players]
        if self._seconds is None:
            return schedule(fmean(calls), sum(player.start_seconds for player in players) if self._played else 0)
        burst = burst_for(max(calls))
        return burst, min(MOST_TURNS, max(2, 2 * int(self._seconds / max(_SHORTEST_STINT, burst * max(calls)) / 2)))

    def _turn(self, player: Player, burst: int, done: float) -> None:
        """`done` is the share of the heat's turns that this one completes."""
        if self._seconds is None:
            player.burst(burst)
        else:
            player.stint(burst, done * self._seconds)

    def _name_the_busy(self) -> None:
        for entrant in () if self._played else self._order:
            if (entrant.idle_cores or 0) > BUSY_CORES:
                message = (
                    f"The {entrant.name} kept using {entrant.idle_cores:.1f} cores between calls, so each worker was "
                    "paused during the other's turn. Look for a background thread, or OMP_WAIT_POLICY=active."
                )
                self.notices.append(Notice(code="busy_when_idle", message=message))

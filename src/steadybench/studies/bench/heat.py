"""Measures pairs. A machine's speed drifts over seconds, so the two sides take turns of a few calls each."""

import math
import random
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack

from steadybench.analysis.assemble import timestamp
from steadybench.analysis.verdicts.pairs import FEWEST_CALLS, SCHEMA_VERSION, Pair
from steadybench.studies.bench.player import Player, SideFailure
from steadybench.system import cgroup

MOST_TURNS = 20
_TURN_SECONDS = 3.0  # of all the turns of a pair, unless its workers took longer than this to start
_BUSY_CORES = 0.1


def burst_for(call_seconds: float) -> int:
    """Enough calls to outlast the cold caches after a switch."""
    return 3 if call_seconds < 0.1 else 2 if call_seconds < 1 else 1


def schedule(call_seconds: float, start_seconds: float) -> tuple[int, int]:
    """The calls in a burst, and an even number of turns."""
    burst = burst_for(call_seconds)
    affordable = max(_TURN_SECONDS, start_seconds) / (2 * burst * call_seconds)
    return burst, min(MOST_TURNS, 2 * max(math.ceil(FEWEST_CALLS / burst / 2), round(affordable / 2)))


def has_room_for(held: int) -> bool:
    """Whether a second worker fits beside one that holds this many bytes. Swapping would raise no error."""
    available = cgroup.counters(cgroup.read("/proc/meminfo")).get("MemAvailable")
    limit = cgroup.memory_limit()
    return (available is None or held < available * 1024) and (not limit or 2 * held < limit)


class _NoRoom(Exception):
    pass


class Match:
    """`apart` is a reason why the two sides must never be loaded at once, if one is known beforehand."""

    def __init__(
        self, players: Sequence[Player], timed: bool, memory: bool, apart: str, remark: Callable[[str, str], None]
    ) -> None:
        self._players, self._timed, self._memory, self._remark = players, timed, memory, remark
        self._mode = "turns"
        self._random = random.Random()  # unseeded, so that no order favours the same side in every gate
        self._order = list(players)
        self._played = 0
        if apart:
            self._alternate(apart)

    def _alternate(self, why: str) -> None:
        self._mode = "alternating"
        self._remark(
            "alternating",
            f"Whole processes alternated instead of taking turns, because {why}. The machine's drift then widens "
            "the interval, and a verdict on time needs many more pairs.",
        )

    def play(self) -> Pair:
        """Raises SideFailure."""
        # Each two pairs have both orders, so that starting first cannot favour a side for long.
        self._order = self._order[::-1] if self._played % 2 else self._random.sample(self._order, 2)
        started = time.monotonic()
        pair = Pair(
            schema_version=SCHEMA_VERSION,
            started_at=timestamp(),
            seconds=0,
            mode="",
            burst=0,
            started_first=self._order[0].side,
            first_in_turn=[],
            sides={},
        )
        if self._mode == "alternating":
            self._one_by_one(pair)
        else:
            try:
                self._together(pair)
            except (_NoRoom, SideFailure) as problem:
                if isinstance(problem, SideFailure) and problem.status != "out_of_memory":
                    raise
                self._one_by_one(pair)  # if a side does not fit even alone, this raises
                self._alternate("both sides do not fit in memory at once")
        self._played += 1
        pair["mode"], pair["seconds"] = self._mode, time.monotonic() - started
        return pair

    def _schedule(self, players: Sequence[Player]) -> tuple[int, int]:
        start_seconds = sum(player.start_seconds for player in players) if self._played else 0
        burst, turns = schedule(sum(player.call_seconds for player in players) / len(players), start_seconds)
        return burst, turns if self._timed else 0

    def _turn(self, player: Player, burst: int, done: float) -> None:
        """`done` is the share of the pair's turns that this one completes."""
        player.burst(burst)

    def _together(self, pair: Pair) -> None:
        with ExitStack() as stack:
            for player in self._order:
                stack.enter_context(player.playing(self._memory))
                if player is self._order[0] and not has_room_for(sum(rank["held"] for rank in player.ready)):
                    raise _NoRoom
                if self._timed and not self._played:
                    self._check_rest(player)
                self._pause(player, True)
            for player in self._order:
                self._pause(player, True)
            pair["burst"], turns = self._schedule(self._order)
            orders = [self._order, self._order[::-1]] * (turns // 2)
            self._random.shuffle(orders)
            pair["first_in_turn"] = [order[0].side for order in orders]
            for turn, order in enumerate(orders, 1):
                for player in order:
                    self._pause(player, False)
                    self._turn(player, pair["burst"], turn / turns)
                    self._pause(player, True)
            for player in self._order:
                self._pause(player, False)
                pair["sides"][player.side] = player.finish(with_output=not self._played)

    def _pause(self, player: Player, paused: bool) -> None:
        if self._mode == "paused":
            player.pause(paused)

    def _check_rest(self, player: Player) -> None:
        if (cores := player.idle_cores()) > _BUSY_CORES:
            self._mode = "paused"
            self._remark(
                "busy_when_idle",
                f"The {player.side} kept using {cores:.1f} cores between calls, so each worker was paused during the "
                "other's turn. Look for a background thread, or OMP_WAIT_POLICY=active.",
            )

    def _one_by_one(self, pair: Pair) -> None:
        pair["first_in_turn"], turns = [], None
        for player in self._order:
            with player.playing(self._memory):
                if turns is None:
                    pair["burst"], turns = self._schedule([player])
                for turn in range(1, turns + 1):
                    self._turn(player, pair["burst"], turn / turns)
                pair["sides"][player.side] = player.finish(with_output=not self._played)

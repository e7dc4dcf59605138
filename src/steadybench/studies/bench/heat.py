"""A heat: any number of live workers that take turns of a few calls, so that the machine's drift falls on all alike."""

import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

from steadybench.analysis.verdicts.pairs import Side
from steadybench.studies.bench.player import Entrant, EntrantFailure, Player
from steadybench.system import cgroup

BUSY_CORES = 0.1


class Heat(ExitStack):
    """Entrants may enter and leave between turns. One that fails is out, and the others can go on."""

    def __init__(self, start: Callable[[Entrant], Player], memory: bool, timed: bool) -> None:
        super().__init__()
        self._start, self._memory, self._timed = start, memory, timed
        self._ends: dict[Entrant, ExitStack] = {}
        self._random = random.Random()  # unseeded, so that no order favours the same entrant in every heat
        self.players: dict[Entrant, Player] = {}
        self.pausing = False  # one uses the CPU between its calls, so each is stopped outside its own turn

    def enter(self, entrant: Entrant) -> None:
        room = cgroup.free_memory() if self.players else None
        if room is not None and any(room <= other.held_bytes for other in self.players.values()):  # swapping is silent
            raise EntrantFailure(entrant, "It does not fit in memory beside the others.", "out_of_memory")
        end = self._ends[entrant] = self.enter_context(ExitStack())
        self.players[entrant] = end.enter_context(self._start(entrant))
        try:
            with self._playing(entrant) as player:
                player.begin(self._memory)
                if self._timed and entrant.idle_cores is None:
                    entrant.idle_cores = player.idle_cores()
        except EntrantFailure as failure:
            failure.crowded = bool(self.players)
            raise
        self.pausing |= (entrant.idle_cores or 0) > BUSY_CORES
        for player in self.players.values():
            player.pause(self.pausing)

    @contextmanager
    def _playing(self, entrant: Entrant) -> Iterator[Player]:
        try:
            yield self.players[entrant]
        except EntrantFailure:
            del self.players[entrant]
            with self._ends.pop(entrant):
                raise

    def orders(self, turns: int) -> list[list[Entrant]]:
        """Random ones, for an even number of turns. Each has its reverse among them, so no place favours anyone."""
        drawn = [self._random.sample(list(self.players), len(self.players)) for _ in range(turns // 2)]
        return self._random.sample([*drawn, *(order[::-1] for order in drawn)], 2 * len(drawn))

    def turn(self, order: Sequence[Entrant], play: Callable[[Player], object]) -> None:
        """Each of these that is still in the heat plays once."""
        for entrant in filter(self.players.__contains__, order):
            with self._playing(entrant) as player:
                play(player)
                player.pause(self.pausing)

    def leave(self, entrant: Entrant, with_output: bool = False, with_work: bool = False) -> Side:
        """End its worker, and give the record of all its turns."""
        with self._playing(entrant) as player:
            side = player.finish(with_output, with_work)
        del self.players[entrant]
        self._ends.pop(entrant).close()
        return side

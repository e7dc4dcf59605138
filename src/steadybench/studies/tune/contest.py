"""All that a tune knows so far, and how far it puts one point behind another."""

from dataclasses import dataclass, field

from steadybench.analysis import race
from steadybench.analysis.quality_difference import paired
from steadybench.analysis.race import Gap
from steadybench.core.metrics import definition, is_score
from steadybench.studies.tune.heats import Heats
from steadybench.studies.tune.screen import Candidate, score

_SCREEN_ERROR = 0.2  # of a time from one brief trial


@dataclass
class Contest:
    metric: str
    limit: float  # the threshold, as a gap
    everyone: dict[str, Candidate] = field(default_factory=dict)  # by point, in the order of the screen
    config: Candidate | None = None  # the user's own, if it runs and does the same work
    ranking: list[Candidate] = field(default_factory=list)  # those within the bounds, without twins, the best first
    heats: Heats | None = None
    finalists: list[Candidate] = field(default_factory=list)  # the best first
    is_complete: bool = False  # whether every point has had its chance

    @property
    def is_exact(self) -> bool:
        """Whether the figure is counted, so that fresh processes would only repeat it."""
        return is_score(self.metric) or self.metric == "memory.weights"

    @property
    def named_reference(self) -> Candidate:
        wanted = [*filter(None, [self.config]), *self.everyone.values()]
        return next(each for each in wanted if each.itself.ran and each.value(self.metric) is not None)

    @property
    def reference(self) -> Candidate:
        return self.named_reference.itself

    def gap(self, candidate: Candidate, leader: Candidate) -> Gap:
        """By the best evidence that there is."""
        if (candidate := candidate.itself) is leader:
            return Gap(0, 0, 0)
        value = score(candidate, self.metric) - score(leader, self.metric)
        if is_score(self.metric):
            return self._of_scores(candidate, leader, value)
        if self.is_exact:
            return Gap(value, value, value)
        if self.heats and (gap := self.heats.gap(candidate.name, leader.name)):
            return gap
        return Gap.around(value, self.limit / 5 if definition(self.metric).metered else _SCREEN_ERROR)

    def _of_scores(self, candidate: Candidate, leader: Candidate, value: float) -> Gap:
        try:
            change = paired(leader.results[0], candidate.results[0], self.metric)
        except ValueError:
            return Gap(value)
        base = leader.value(self.metric) or 0
        low, high = sorted(race.harm(self.metric, base + end) - score(leader, self.metric) for end in change[1:])
        return Gap(value, low, high)

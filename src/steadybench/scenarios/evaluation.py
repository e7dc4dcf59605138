"""The evaluation scenario: read and check the data, load, then predict and score every example."""

from steadybench.config.evaluation import EvaluationConfig
from steadybench.core.result import Call, Rank
from steadybench.measure.engine import Subject, Workload
from steadybench.measure.scenario import Scenario
from steadybench.measure.session import Progress, Stage


class Evaluation(Scenario):
    def run(self) -> Rank:
        self._prepare()
        self._load()
        self.session.report(Progress("first call", stage=Stage.FIRST_CALL))
        self.first_call = Call(latency=self.engine.clock().time(self.engine.forward())[0])
        quality = self._score(self.engine)
        self._meter_energy(self._scoring)
        self._weigh()
        record = self._record()
        record["effective"]["method"] = "evaluation"
        record["quality"] = quality
        return record

    def _scoring(self) -> list[Call]:
        """For energy, a call is the scoring of all the examples."""
        latency, quality = self.engine.clock().time(lambda: self._score(self.engine))
        return [Call(latency=latency, rows=quality["examples"])]

    def _workload(self, subject: Subject) -> Workload:
        config = self.session.experiment.scenario
        assert isinstance(config, EvaluationConfig)
        workload, self._score = subject.exam(config)
        return workload

"""DeepSpeed's inference engine."""

from steadybench.runtime.backends.pytorch.step import Step


class DeepSpeed(Step):
    pass

"""Splitting the model over the ranks."""

from steadybench.runtime.backends.pytorch.step import Step


class TensorParallel(Step):
    pass

"""The names of the tasks."""

from steadybench.config.values import one_of

task_name = one_of("text-generation", "fill-mask", "feature-extraction", "text-classification")

# Splits a model over two ranks with transformers' own plan. Each rank holds about half of the weights.
defaults:
  - steadybench
  - _self_
  - override launcher: torchrun

backend:
  model: EleutherAI/pythia-70m
  torch_dtype: float32
  tp_plan: auto
launcher:
  nproc_per_node: 2

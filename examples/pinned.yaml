# Keeps the worker to one core and 2 GiB, as a small container would.
defaults:
  - steadybench
  - _self_

backend:
  model: distilbert/distilgpt2
  device: cpu
launcher:
  cpu_affinity: 0
  memory_limit: 2GiB

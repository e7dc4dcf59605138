# Splits a model over two ranks with DeepSpeed's inference engine. Needs the `deepspeed` extra.
defaults:
  - steadybench
  - _self_
  - override launcher: torchrun

backend:
  model: google-t5/t5-small
  deepspeed_inference: true
launcher:
  nproc_per_node: 2

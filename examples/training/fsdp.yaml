# Full fine-tuning, with the weights, gradients and optimizer state shared out between two ranks.
defaults:
  - steadybench
  - _self_
  - override scenario: training
  - override launcher: torchrun

backend:
  model: distilbert/distilgpt2

scenario:
  strategy: fsdp
  optimizer: adamw_fused
  max_grad_norm: 1.0
  gradient_accumulation_steps: 2

# Eager attention. Sweep it with: -m backend.attn_implementation=eager,sdpa
defaults:
  - steadybench
  - _self_

backend:
  model: distilbert/distilbert-base-uncased-finetuned-sst-2-english
  attn_implementation: eager

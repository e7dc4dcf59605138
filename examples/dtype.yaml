# The weights in bfloat16. Sweep it with: -m backend.torch_dtype=float32,bfloat16
defaults:
  - steadybench
  - _self_

backend:
  model: distilbert/distilbert-base-uncased-finetuned-sst-2-english
  torch_dtype: bfloat16

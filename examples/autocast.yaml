# Mixed precision: float32 weights, with the matrix products in bfloat16.
defaults:
  - steadybench
  - _self_

backend:
  model: distilbert/distilbert-base-uncased-finetuned-sst-2-english
  autocast_enabled: true
  autocast_dtype: bfloat16

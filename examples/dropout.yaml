# The model in training mode, so that dropout is part of the time.
defaults:
  - steadybench
  - _self_

backend:
  model: distilbert/distilbert-base-uncased-finetuned-sst-2-english
  eval_mode: false

# TF32 for the float32 matrix products of a CUDA GPU. On a CPU the key is noted and the run goes on.
defaults:
  - steadybench
  - _self_

backend:
  model: distilbert/distilbert-base-uncased-finetuned-sst-2-english
  allow_tf32: true

# PyTorch's fused encoder on a half-padded batch, whose padding it skips.
defaults:
  - steadybench
  - _self_

backend:
  model: distilbert/distilbert-base-uncased-finetuned-sst-2-english
  to_bettertransformer: true

scenario:
  input_shapes:
    batch_size: 4
    padding: 0.5

# A grid in a file: two dtypes at two batch sizes, each in three fresh processes.
defaults:
  - steadybench
  - _self_

backend:
  model: distilbert/distilbert-base-uncased-finetuned-sst-2-english

scenario:
  trials: 3
  input_shapes:
    sequence_length: 32

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      backend.torch_dtype: float32,bfloat16
      scenario.input_shapes.batch_size: 1,4

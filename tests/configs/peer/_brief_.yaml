defaults:
  - override scenario: inference

scenario:
  iterations: 2
  duration: 0
  warmup_runs: 1
  memory: false
  input_shapes:
    batch_size: 2
    sequence_length: 8

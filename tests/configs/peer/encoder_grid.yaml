defaults:
  - _base_
  - _brief_
  - _self_

name: encoder

backend:
  model: models/bert
  task: text-classification

hydra:
  mode: MULTIRUN
  job:
    config:
      override_dirname:
        exclude_keys: [backend.model]
  sweeper:
    params:
      scenario.input_shapes.batch_size: 1,3
      +backend.attn_implementation: eager

# A hub model from its config alone, with random weights and a third of its layers.
defaults:
  - steadybench
  - _self_

backend:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  no_weights: true

model:
  overrides:
    num_hidden_layers: 10

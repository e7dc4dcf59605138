defaults:
  - _base_
  - _brief_
  - _two_ranks_
  - _self_

name: split

backend:
  model: models/llama
  tp_plan: auto

scenario:
  new_tokens: 2

# Generation with a cache that is allocated once, at its full length.
defaults:
  - steadybench
  - _self_

backend:
  model: distilbert/distilgpt2
  cache_implementation: static

scenario:
  new_tokens: 8

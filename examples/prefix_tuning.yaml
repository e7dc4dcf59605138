# Generation behind a prefix of virtual tokens.
defaults:
  - steadybench
  - _self_

backend:
  model: distilbert/distilgpt2
  peft_type: PREFIX_TUNING
  peft_config:
    num_virtual_tokens: 16

scenario:
  new_tokens: 8

# Builds on the packaged llama_bnb: 8-bit weights, with the down projections left unquantized.
defaults:
  - llama_bnb
  - _self_
  - override quantization: bnb_8bit

quantization:
  skip_modules: [down_proj]

scenario:
  new_tokens: 16

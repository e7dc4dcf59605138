# The shape of Llama 3.1 8B.
defaults:
  - llama_3_8b
  - _self_

name: llama_3_1_8b
max_position_embeddings: 131072
rope_scaling:
  rope_type: llama3
  factor: 8.0
  low_freq_factor: 1.0
  high_freq_factor: 4.0
  original_max_position_embeddings: 8192

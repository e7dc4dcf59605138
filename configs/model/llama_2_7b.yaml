# The shape of Llama 2 7B.
defaults:
  - llama
  - _self_

name: llama_2_7b
max_position_embeddings: 4096
rms_norm_eps: 1.0e-5

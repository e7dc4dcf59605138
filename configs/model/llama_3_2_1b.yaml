# The shape of Llama 3.2 1B.
defaults:
  - llama_3_1_8b
  - _self_

name: llama_3_2_1b
hidden_size: 2048
intermediate_size: 8192
num_hidden_layers: 16
num_attention_heads: 32
tie_word_embeddings: true
rope_scaling:
  factor: 32.0

# The shape of Llama 3.2 3B.
defaults:
  - llama_3_2_1b
  - _self_

name: llama_3_2_3b
hidden_size: 3072
intermediate_size: 8192
num_hidden_layers: 28
num_attention_heads: 24

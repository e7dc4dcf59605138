# The shape of Llama 2 70B.
defaults:
  - llama_2_7b
  - _self_

name: llama_2_70b
hidden_size: 8192
intermediate_size: 28672
num_hidden_layers: 80
num_attention_heads: 64
num_key_value_heads: 8

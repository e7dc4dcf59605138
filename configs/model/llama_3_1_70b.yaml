# The shape of Llama 3.1 70B, and of Llama 3.3 70B.
defaults:
  - llama_3_1_8b
  - _self_

name: llama_3_1_70b
hidden_size: 8192
intermediate_size: 28672
num_hidden_layers: 80
num_attention_heads: 64

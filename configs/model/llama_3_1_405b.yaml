# The shape of Llama 3.1 405B.
defaults:
  - llama_3_1_8b
  - _self_

name: llama_3_1_405b
hidden_size: 16384
intermediate_size: 53248
num_hidden_layers: 126
num_attention_heads: 128

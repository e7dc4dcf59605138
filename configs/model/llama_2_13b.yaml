# The shape of Llama 2 13B.
defaults:
  - llama_2_7b
  - _self_

name: llama_2_13b
hidden_size: 5120
intermediate_size: 13824
num_hidden_layers: 40
num_attention_heads: 40

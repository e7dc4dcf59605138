# The shape of StarCoder2 7B.
defaults:
  - starcoder2_3b
  - _self_

name: starcoder2_7b
hidden_size: 4608
num_hidden_layers: 32
num_attention_heads: 36
num_kv_heads: 4
rope_theta: 1000000.0

# The shape of StarCoder2 15B.
defaults:
  - starcoder2_3b
  - _self_

name: starcoder2_15b
hidden_size: 6144
num_hidden_layers: 40
num_attention_heads: 48
num_kv_heads: 4
rope_theta: 100000.0
tie_word_embeddings: false

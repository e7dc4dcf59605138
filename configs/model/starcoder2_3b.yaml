# The shape of StarCoder2 3B.
defaults:
  - starcoder2
  - _self_

name: starcoder2_3b
hidden_size: 3072
num_hidden_layers: 30
num_attention_heads: 24
num_kv_heads: 2
grouped_query: true
vocab_size: 49152
max_position_embeddings: 16384
sliding_window_size: 4096
rope_theta: 999999.4420358813
bos_token_id: 0
eos_token_id: 0

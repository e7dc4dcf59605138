# A Starcoder2 for tests and trials.
defaults:
  - starcoder2
  - _self_

name: starcoder2_tiny
hidden_size: 64
num_hidden_layers: 2
num_attention_heads: 4
vocab_size: 256
max_position_embeddings: 512
bos_token_id: 0
eos_token_id: 0

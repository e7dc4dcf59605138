# A Llama for tests and trials. Its sizes suit bitsandbytes and two-way tensor parallelism.
defaults:
  - llama
  - _self_

name: llama_tiny
hidden_size: 64
intermediate_size: 128
num_hidden_layers: 2
num_attention_heads: 4
num_key_value_heads: 2
vocab_size: 256
max_position_embeddings: 512

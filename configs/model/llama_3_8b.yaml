# The shape of Llama 3 8B.
defaults:
  - llama
  - _self_

name: llama_3_8b
hidden_size: 4096
intermediate_size: 14336
num_hidden_layers: 32
num_attention_heads: 32
num_key_value_heads: 8
vocab_size: 128256
max_position_embeddings: 8192
rms_norm_eps: 1.0e-5
rope_theta: 500000.0
bos_token_id: 128000
eos_token_id: 128001

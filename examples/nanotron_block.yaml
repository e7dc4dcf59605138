# A model that has not been trained yet. `init_method` and `model_config` are as in a nanotron training file.
defaults:
  - steadybench
  - _self_

model:
  init_method:
    std: 0.025
  model_config:
    is_starcoder2_config: true
    hidden_size: 512
    num_hidden_layers: 4
    num_attention_heads: 8
    grouped_query: true
    num_kv_heads: 2
    sliding_window_size: 64
    global_attn_layers: [0, 3]

scenario:
  input_shapes:
    sequence_length: 256

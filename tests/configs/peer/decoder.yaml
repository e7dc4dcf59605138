defaults:
  - _base_
  - _brief_
  - _self_
  - override backend: pytorch

name: decoder_${backend.torch_dtype}

backend:
  model: models/llama
  no_weights: true
  torch_dtype: bfloat16
  intra_op_num_threads: 1
  inter_op_num_threads: 1

launcher:
  device_isolation: false
  device_isolation_action: kill

scenario:
  energy: true
  generate_kwargs:
    min_new_tokens: 3
    max_new_tokens: 3
  call_kwargs:
    num_inference_steps: 4

defaults:
  - _base_
  - _fine_tune_
  - _self_
  - override backend: pytorch

name: fine_tune

backend:
  model: models/llama
  no_weights: true
  peft_type: LORA

scenario:
  memory: true
  energy: true
  dataset_shapes:
    dataset_size: 64
    sequence_length: 12
  training_arguments:
    per_device_train_batch_size: 3
    gradient_accumulation_steps: 2
    gradient_checkpointing: true
    optim: adamw_torch_fused
    max_grad_norm: 0.5
    bf16: true
    logging_steps: 10

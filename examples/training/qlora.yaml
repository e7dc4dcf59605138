# QLoRA: adapters on every linear layer of a 4-bit base.
defaults:
  - steadybench
  - _self_
  - override model: smollm2_135m
  - override quantization: bnb_nf4
  - override scenario: training

backend:
  peft_type: LORA
  peft_config:
    r: 16
    target_modules: all-linear

quantization:
  bnb_4bit_compute_dtype: float32  # bfloat16 on a GPU; most CPUs are many times slower in it

scenario:
  gradient_checkpointing: true
  input_shapes:
    sequence_length: 128

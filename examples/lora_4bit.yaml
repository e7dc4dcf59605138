# A LoRA adapter on a 4-bit base.
defaults:
  - steadybench
  - _self_
  - override quantization: bnb_nf4

backend:
  model: distilbert/distilbert-base-uncased-finetuned-sst-2-english
  peft_type: LORA
  peft_config:
    r: 8
    target_modules: [q_lin, v_lin]

quantization:
  bnb_4bit_compute_dtype: bfloat16

# bitsandbytes written as a map, with the first layer left unquantized.
defaults:
  - steadybench
  - _self_

backend:
  model: distilbert/distilbert-base-uncased-finetuned-sst-2-english
  quantization_config:
    quant_method: bitsandbytes
    load_in_4bit: true
    bnb_4bit_quant_type: nf4
    bnb_4bit_compute_dtype: bfloat16
    skip_modules: [layer.0]

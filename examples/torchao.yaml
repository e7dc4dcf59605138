# int8 weights through torchao, which runs on a CPU too. It needs: pip install torchao
defaults:
  - steadybench
  - _self_

backend:
  model: distilbert/distilbert-base-uncased-finetuned-sst-2-english
  quantization_config:
    quant_method: torchao
    quant_type: int8_weight_only

# A small real Llama in bitsandbytes nf4, measured while it generates.
defaults:
  - steadybench
  - _self_
  - override model: smollm2_135m
  - override quantization: bnb_nf4

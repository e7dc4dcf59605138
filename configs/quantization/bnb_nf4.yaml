defaults:
  - bnb_4bit
  - _self_

name: bnb_nf4
bnb_4bit_quant_type: nf4

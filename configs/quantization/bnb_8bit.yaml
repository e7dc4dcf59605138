defaults:
  - bnb
  - _self_

name: bnb_8bit
load_in_8bit: true

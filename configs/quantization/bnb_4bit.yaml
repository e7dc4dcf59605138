defaults:
  - bnb
  - _self_

name: bnb_4bit
load_in_4bit: true

# The config that `bench` uses when none is named. List it under `defaults` to build on it.
defaults:
  - _root_
  - backend: pytorch
  - model: pretrained
  - quantization: none
  - scenario: inference
  - launcher: process
  - _self_

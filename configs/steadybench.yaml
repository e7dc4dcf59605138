# The config that `bench` uses when none is named. List it under `defaults` to build on it.
defaults:
  - benchmark
  - backend: pytorch
  - scenario: inference
  - launcher: process
  - _self_

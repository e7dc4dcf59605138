# torch.compile on each repeated block, with the compile time apart from the steady time.
defaults:
  - steadybench
  - _self_

backend:
  model: distilbert/distilbert-base-uncased-finetuned-sst-2-english
  torch_compile: true
  torch_compile_target: regions  # or forward, or model
  torch_compile_config:
    fullgraph: true

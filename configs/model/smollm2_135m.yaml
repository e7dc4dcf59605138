defaults:
  - pretrained
  - _self_

name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct

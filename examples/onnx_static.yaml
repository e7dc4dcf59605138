# A classifier in ONNX Runtime with static int8. It needs the onnx extra.
defaults:
  - steadybench
  - _self_
  - override backend: onnxruntime
  - override quantization: onnx_static

backend:
  model: distilbert/distilbert-base-uncased-finetuned-sst-2-english
  optimization_level: 99
quantization:
  dataset:
    path: tradeoff/reviews.csv
    calibration_split: train[300:]
  calibration:
    num_calibration_samples: 50

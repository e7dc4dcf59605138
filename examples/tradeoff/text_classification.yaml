# bench tradeoff examples/tradeoff/text_classification.yaml
# For static quantization, add: quantization_approach=static calibration.method=minmax
model_name_or_path: distilbert/distilbert-base-uncased-finetuned-sst-2-english
task: text-classification
task_args:
  is_regression: false
framework: onnxruntime
framework_args:
  optimization_level: 99
quantization_approach: dynamic
operators_to_quantize: [MatMul]
dataset:
  path: reviews.csv
  eval_split: train[:300]
  calibration_split: train[300:]
  data_keys:
    primary: text
  ref_keys: [label]
metrics: [accuracy, f1]
time_benchmark_args:
  duration: 5
  warmup_runs: 3
batch_sizes: [1, 8]
input_lengths: [128]

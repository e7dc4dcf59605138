# bench tradeoff examples/tradeoff/token_classification.yaml
# For static quantization, add: quantization_approach=static calibration.num_calibration_samples=16
model_name_or_path: dslim/bert-base-NER
task: token-classification
framework: onnxruntime
quantization_approach: dynamic
operators_to_quantize: [MatMul]
per_channel: true
dataset:
  path: entities.jsonl
  eval_split: train[:40]
  calibration_split: train[40:]
  data_keys:
    primary: words
  ref_keys: [tags]
metrics: [seqeval]
time_benchmark_args:
  duration: 5
  warmup_runs: 3
batch_sizes: [1]
input_lengths: [32, 128]

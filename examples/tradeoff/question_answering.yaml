# bench tradeoff examples/tradeoff/question_answering.yaml
model_name_or_path: distilbert/distilbert-base-cased-distilled-squad
task: question-answering
framework: onnxruntime
framework_args:
  opset: 13
  optimization_level: 99
quantization_approach: static
calibration:
  method: percentile
  num_calibration_samples: 12
  calibration_histogram_percentile: 99.999
dataset:
  path: questions.jsonl
  eval_split: train[:36]
  calibration_split: train[36:]
  data_keys:
    primary: question
    secondary: context
  ref_keys: [answers]
metrics: [squad]
time_benchmark_args:
  duration: 5
  warmup_runs: 3
batch_sizes: [1]
input_lengths: [384]

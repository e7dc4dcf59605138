# bench tradeoff examples/tradeoff/image_classification.yaml
# For static quantization, add: quantization_approach=static calibration.num_calibration_samples=15
model_name_or_path: google/vit-base-patch16-224
task: image-classification
framework: onnxruntime
quantization_approach: dynamic
operators_to_quantize: [MatMul]
dataset:
  path: images
  eval_split: test
  calibration_split: train
  # From the folders' names to the numbers of the model's ImageNet classes.
  label_map: {clock: 409, crossword: 918, envelope: 549, maze: 646, traffic_light: 920}
metrics: [accuracy, top5_accuracy]
time_benchmark_args:
  duration: 5
  warmup_runs: 3
batch_sizes: [1]

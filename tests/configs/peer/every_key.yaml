# As that tool saves a config: no defaults list, and each key of its schemas with a value.
name: every_key
print_report: false
log_report: true
environment:
  cpu_count: 64
  system: Linux

backend:
  name: pytorch
  version: 2.4.0+cu121
  _target_: optimum_benchmark.backends.pytorch.backend.PyTorchBackend
  model: models/llama
  processor: models/llama
  task: text-generation
  library: transformers
  model_type: llama
  device: cpu
  device_ids: null
  seed: 7
  inter_op_num_threads: null
  intra_op_num_threads: -1
  model_kwargs: {}
  processor_kwargs: {}
  no_weights: false
  tp_plan: null
  device_map: null
  torch_dtype: float32
  eval_mode: true
  to_bettertransformer: false
  low_cpu_mem_usage: null
  attn_implementation: null
  cache_implementation: null
  allow_tf32: false
  autocast_enabled: false
  autocast_dtype: null
  torch_compile: false
  torch_compile_target: forward
  torch_compile_config: {}
  quantization_scheme: null
  quantization_config: {}
  deepspeed_inference: false
  deepspeed_inference_config: {}
  peft_type: null
  peft_config: {}

scenario:
  name: inference
  _target_: optimum_benchmark.scenarios.inference.scenario.InferenceScenario
  iterations: 0
  duration: 0
  warmup_runs: 0
  input_shapes:
    batch_size: 2
    sequence_length: 6
    num_choices: 2
    vocab_size: 100
  new_tokens: 3
  memory: false
  latency: true
  energy: false
  forward_kwargs: {}
  generate_kwargs:
    max_new_tokens: 50
    num_beams: 1
  call_kwargs: {}

launcher:
  name: torchrun
  _target_: optimum_benchmark.launchers.torchrun.launcher.TorchrunLauncher
  device_isolation: false
  device_isolation_action: null
  numactl: false
  numactl_kwargs: {}
  min_nodes: 1
  max_nodes: 1
  nproc_per_node: 1
  role: benchmarker
  monitor_interval: 30
  rdzv_id: 5f0c2b1e-aaaa-4bbb-8ccc-000000000001
  rdzv_backend: c10d
  rdzv_endpoint: localhost:0
  rdzv_configs:
    rank: 0
    timeout: -1
  rdzv_timeout: -1
  max_restarts: 0
  start_method: spawn
  local_addr: null
  socket_ifname: null

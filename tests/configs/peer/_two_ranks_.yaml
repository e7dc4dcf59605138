defaults:
  - override launcher: torchrun

launcher:
  nproc_per_node: 2
  role: timer
  monitor_interval: 5
  max_restarts: 1

hydra:
  job:
    env_set:
      LOG_ALL_RANKS: 1

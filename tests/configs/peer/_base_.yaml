defaults:
  - benchmark
  - backend: pytorch
  - scenario: inference
  - launcher: process
  - _self_
  - override hydra/hydra_logging: colorlog
  - override hydra/job_logging: colorlog

print_report: true
log_report: true

backend:
  device: cpu

hydra:
  job:
    chdir: true
    env_set:
      OVERRIDE_BENCHMARKS: 1
  run:
    dir: single/${name}
  sweep:
    dir: grids/${name}
    subdir: ${hydra.job.override_dirname}

defaults:
  - _base_
  - _brief_
  - _self_
  - override launcher: inline

name: debugged

backend:
  model: models/known
  model_kwargs:
    trust_remote_code: true

launcher:
  device_isolation: false
  device_isolation_action: null
  numactl: false
  numactl_kwargs: {}

scenario:
  new_tokens: 2

hydra:
  job:
    env_set:
      MARKER: from ${name}

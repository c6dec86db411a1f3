# Every sweep starts from these settings. docs/reference/sweeps.md explains them.
root: outputs

sweep:
  name: null
  params: {}
  zip: []
  cases: []
  choices: {}
  without_gpus: {}
  metric: null
  goal: max
  average_over: []
  require: []
  require_of: all
  caveat: null
  notify: null
  search: {method: grid, trials: null, seed: 0, startup: null, parallel: null}
  prune: {method: null, stage: null, metric: null, goal: null, min_step: null, factor: null}

cluster:
  address: null
  cpus: null
  gpus: null
  gpu_memory: null
  memory: null
  dashboard: true
  autoscale: auto

stages: {}
training_mode: null
artifact_repo_id: null

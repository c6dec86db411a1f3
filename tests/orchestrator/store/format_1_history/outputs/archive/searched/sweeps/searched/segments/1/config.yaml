root: outputs
sweep:
  name: null
  params:
    x: interval(0, 1)
  cases: []
  choices: {}
  without_gpus: {}
  metric: climb.height
  goal: max
  average_over: []
  require: []
  search:
    method: tpe
    trials: 3
    seed: 0
    startup: null
    parallel: 1
  prune:
    method: null
    stage: null
    metric: height
    goal: null
    min_step: null
    factor: null
cluster:
  address: null
  cpus: 1
  gpus: null
  memory: null
  dashboard: false
  autoscale: auto
stages:
  climb:
    cmd:
    - bash
    - climb.sh
    - ${out:}
    - ${x}
training_mode: null
artifact_repo_id: null
x: 0

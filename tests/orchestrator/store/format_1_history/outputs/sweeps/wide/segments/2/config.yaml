root: outputs
sweep:
  name: null
  params:
    lr:
    - 1
    - 2
    seed:
    - 0
    - 1
  cases: []
  choices: {}
  without_gpus: {}
  metric: train.score
  goal: max
  average_over:
  - seed
  require: []
  search:
    method: grid
    trials: null
    seed: 0
    startup: null
    parallel: null
  prune:
    method: null
    stage: null
    metric: null
    goal: null
    min_step: null
    factor: null
cluster:
  address: null
  cpus: 2
  gpus: 1
  memory: null
  dashboard: false
  autoscale: auto
stages:
  prepare:
    cmd:
    - bash
    - -c
    - 'echo prepared; echo ''{"cost_usd": 1}'' > "$0/result.json"'
    - ${out:}
  train:
    cmd:
    - bash
    - train.sh
    - ${out:}
    - ${lr}
    - ${seed}
    - ${out:prepare}
    resources:
      gpus: 0.5
    retries: 1
  borrowed:
    from: outputs/mine
  export:
    cmd:
    - bash
    - -c
    - mkdir -p outputs/exports; echo exported | tee outputs/exports/table > "$0/note"
    - ${out:}
    outputs:
    - outputs/exports
  best:
    scope: sweep
    cmd:
    - bash
    - -c
    - tee "$1" < "$0/weights" > "$2/copy"
    - ${out:train}
    - ${sweep_dir:}/best
    - ${out:}
    outputs:
    - ${sweep_dir:}/best
training_mode: null
artifact_repo_id: null
lr: 1
seed: 1

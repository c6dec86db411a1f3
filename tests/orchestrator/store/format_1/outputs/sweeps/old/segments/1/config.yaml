root: outputs
sweep:
  name: null
  params:
    lr:
    - 0.1
    - 0.2
  cases: []
  choices: {}
  without_gpus: {}
  metric: train.score
  goal: max
  average_over: []
  require: []
cluster:
  address: null
  cpus: 1
  gpus: null
  memory: null
  dashboard: false
  autoscale: auto
stages:
  prepare:
    cmd:
    - sh
    - prepare.sh
    - ${out:}
    retries: 1
  train:
    cmd:
    - sh
    - -c
    - 'echo "{\"score\": $2}" > "$0/result.json"'
    - ${out:}
    args:
      lr: ${lr}
      data: ${out:prepare}
    env:
      MODE: fast
  report:
    cmd:
    - cp
    - ${out:train}/result.json
    - ${out:}/best.json
    scope: sweep
training_mode: null
artifact_repo_id: null
lr: 0

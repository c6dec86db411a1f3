# Not a shipped sweep. It sets every field of `sweep`, `cluster` and a stage, and uses every resolver.
root: outputs
lr: 0.1
seed: 0
size: small

sweep:
  name: every_field
  params: {lr: [0.1, 0.2], seed: [0, 1]}
  cases:
    - {when: {lr: 0.2}, set: {size: large}}
  choices: {size: [small, large]}
  without_gpus: {size: small}
  metric: train.score
  goal: max
  average_over: [seed]
  require: [train.sound]
  caveat: Nothing is trained.
  search: {method: tpe, trials: 2, seed: 0, startup: 2, parallel: 2}
  prune: {method: asha, stage: train, metric: score, goal: max, min_step: 1, factor: 2}

cluster: {address: local, cpus: 2, gpus: 1, memory: 4GB, dashboard: false, autoscale: false}

stages:
  prepare:
    from: data
  train:
    cmd: [echo, "${out:}", "${out:prepare}"]
    settings: {size: "${slug:${size}}"}
    args: {lr: "${lr}", seed: "${seed}", year: "${now:%Y}"}
    arg_format: "{name}={value}"
    env: {MODE: "${oc.env:MODE,fast}"}
    unkeyed: [year]
    needs: [prepare]
    inputs: ["${local_paths:data/rows.txt}"]
    version: 1
    enabled: ${all:true,${if:${eq:${size},none},false,true}}
    resources: {cpus: 1, gpus: 0.5, memory: 1GB, accelerator: H100, custom: {licence: 1}}
    retries: 1
    timeout: 2h
    idle_timeout: 30m
    grace: 90s
    metrics: ${out:}/curve.jsonl
    result: ${out:}/figures.json
    check: [python, -c, "import json, sys; print([[] for _ in json.load(sys.stdin)])"]
  summarise:
    scope: sweep
    cmd: [echo, "${trials:}", "${first_out:train,prepare}"]
    outputs: ["${sweep_dir:}/summary"]

lr: 0
sweep:
  params: {lr: [0.1, 0.2]}
  metric: train.score
cluster: {cpus: 1, dashboard: false}
stages:
  prepare:
    cmd: [sh, prepare.sh, "${out:}"]
    retries: 1
  train:
    cmd: [sh, -c, 'echo "{\"score\": $2}" > "$0/result.json"', "${out:}"]
    args: {lr: "${lr}", data: "${out:prepare}"}
    env: {MODE: fast}
  report:
    cmd: [cp, "${out:train}/result.json", "${out:}/best.json"]
    scope: sweep

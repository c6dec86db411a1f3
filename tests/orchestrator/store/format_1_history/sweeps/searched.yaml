x: 0
sweep:
  params: {x: "interval(0, 1)"}
  metric: climb.height
  search: {method: tpe, trials: 3, parallel: 1}
  prune: {metric: height}
cluster: {cpus: 1, dashboard: false}
stages:
  climb:
    cmd: [bash, climb.sh, "${out:}", "${x}"]

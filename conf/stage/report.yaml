# @package _global_
report:
  title: null                # null is the sweep's name
  license: null              # the Hub's id of a licence, such as apache-2.0

stages:
  report:
    enabled: true
    scope: sweep
    cmd: [python, -m, workers.report]
    check: [python, -m, workers.validate]
    version: 3
    settings: ${report}
    args:
      trials: "${trials:}"
      output_dir: "${out:}"

# @package _global_
# Written by `make generate`, from the settings classes and conf/wiring.yaml. Edit those.
stages:
  report:
    enabled: true
    cmd:
    - python
    - -m
    - workers.report
    check:
    - python
    - -m
    - workers.validate
    version_covers:
    - workers
    settings: ${report}
    args:
      trials: ${trials:}
      output_dir: ${out:}
    scope: sweep
    version: 3
report:
  title: null
  license: null

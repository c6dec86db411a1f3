# @package _global_
# Written by `make generate`, from the settings classes and conf/wiring.yaml. Edit those.
stages:
  corpus:
    enabled: true
    cmd:
    - python
    - -m
    - workers.corpus
    check:
    - python
    - -m
    - workers.validate
    version_covers:
    - workers
    settings: ${corpus}
    args:
      output_dir: ${out:}
      data: ${out:bootstrap}
      system: ${task.system}
      preferences: ${if:${wiring.preference_training},true,null}
    version: 2
corpus:
  size: all
  sft_rows: null
  rl_rows: null
  validation_rows: null
  test_rows: null
  disjoint: null
  seed: 0
wiring:
  preference_training: ${eq:${training_mode},preference}

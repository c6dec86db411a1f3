# @package _global_
# Written by `make generate`, from the settings classes and conf/wiring.yaml. Edit those.
stages:
  ablations:
    enabled: ${stages.evaluate.enabled}
    cmd:
    - python
    - -m
    - workers.ablations
    check:
    - python
    - -m
    - workers.validate
    version_covers:
    - workers
    args:
      base: ${first_out:baselines}
      sft: ${wiring.sft_evaluation}
      rl: ${wiring.rl_evaluation}
      output_dir: ${out:}
    version: 1
wiring:
  sft_evaluation: ${if:${stages.rl.enabled},${first_out:evaluate_sft},${out:evaluate}}
  rl_evaluation: ${if:${stages.rl.enabled},${out:evaluate},null}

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
      sft_is_init: ${if:${wiring.trains_sft},null,true}
      rl: ${wiring.rl_evaluation}
      output_dir: ${out:}
    version: 1
wiring:
  sft_evaluation: ${if:${stages.rl.enabled},${first_out:evaluate_sft},${out:evaluate}}
  rl_evaluation: ${if:${stages.rl.enabled},${out:evaluate},null}
  rl_init: ${if:${oc.select:stages.rl.enabled,false},${oc.select:rl.init,null},null}
  trains_sft: ${eq:${wiring.rl_init},null}

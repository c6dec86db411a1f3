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
      dpo: ${wiring.dpo_evaluation}
      rl: ${wiring.rl_evaluation}
      output_dir: ${out:}
    version: 1
wiring:
  sft_evaluation: ${if:${wiring.trains_on},${first_out:evaluate_sft},${out:evaluate}}
  dpo_evaluation: ${if:${wiring.has_dpo},${out:evaluate},null}
  rl_evaluation: ${if:${stages.rl.enabled},${out:evaluate},null}
  preference_training: ${eq:${training_mode},preference}
  has_dpo: ${all:${wiring.preference_training},${oc.select:stages.dpo.enabled,false}}
  trains_on: ${if:${wiring.has_dpo},true,${stages.rl.enabled}}
  rl_init: ${if:${oc.select:stages.rl.enabled,false},${oc.select:rl.init,null},null}
  later_init: ${if:${eq:${training_mode},preference},${oc.select:dpo.init,null},${wiring.rl_init}}
  trains_sft: ${eq:${wiring.later_init},null}

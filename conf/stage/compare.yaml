# @package _global_
# Written by `make generate`, from the settings classes and conf/wiring.yaml. Edit those.
stages:
  compare:
    enabled: ${stages.evaluate.enabled}
    cmd:
    - python
    - -m
    - workers.compare
    check:
    - python
    - -m
    - workers.validate
    version_covers:
    - workers
    settings: ${compare}
    args:
      base: ${first_out:baselines}
      sft: ${wiring.sft_evaluation}
      sft_is_init: ${if:${wiring.trains_sft},null,true}
      dpo: ${wiring.dpo_evaluation}
      rl: ${wiring.rl_evaluation}
      output_dir: ${out:}
      training: ${if:${wiring.has_dpo},${out:dpo},${first_out:rl}}
    version: 3
compare:
  max_exploit_rate: 0.35
  max_reward_gap: 0.25
  min_validity: 0.8
  high_reward: null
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

# @package _global_
# Written by `make generate`, from the settings classes and conf/wiring.yaml. Edit those.
stages:
  demonstrate:
    enabled: ${all:${router.enabled},${wiring.trains_sft}}
    cmd:
    - python
    - -m
    - workers.demonstrate
    check:
    - python
    - -m
    - workers.validate
    version_covers:
    - workers
    settings: ${demonstrate}
    args:
      corpus: ${out:corpus}
      api: ${router.api}
      problem_cap: ${budget.max_problems}
      output_dir: ${out:}
      router:
        stand_ins: ${router_env.stand_ins}
        workers: ${router_env.workers}
        max_steps_per_traj: ${router_env.max_steps_per_traj}
        reply_characters: ${router_env.reply_characters}
    unkeyed:
    - api
    version: 1
    uses:
      corpus:
      - sft.jsonl
      - rl.jsonl
demonstrate:
  rows: 256
  seed: 0
wiring:
  rl_init: ${if:${oc.select:stages.rl.enabled,false},${oc.select:rl.init,null},null}
  later_init: ${if:${eq:${training_mode},preference},${oc.select:dpo.init,null},${wiring.rl_init}}
  trains_sft: ${eq:${wiring.later_init},null}

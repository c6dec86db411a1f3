# @package _global_
# With router.enabled, the policy answers the task's questions by directing workers.
defaults:
  - router_defaults
  - _self_

wiring:
  made_up_prices: ${all:${router.enabled},${router.stand_ins}}

sweep:
  caveat: "${if:${wiring.made_up_prices},'The workers are stand-ins: their prices are made up, and nothing was paid.',${oc.select:wiring.rehearsal_caveat,null}}"

router:
  enabled: false

router_env:
  stand_ins: ${router.stand_ins}
  workers: ${if:${router.stand_ins},null,${router.workers}}
  max_steps_per_traj: ${router.max_steps_per_traj}
  reply_characters: ${router.reply_characters}
  rewards: ${router.rewards}

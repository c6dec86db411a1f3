# @package _global_
# With router.enabled, the policy answers the task's questions by directing workers. docs/router.md explains these.
sweep:
  caveat: "${if:${router.enabled},${if:${router.stand_ins},'The workers are stand-ins: their prices are made up, and nothing was paid.',null},null}"

router:
  enabled: false
  workers: null                    # TAG: {model, provider, base_url, api_key_env, price_in, price_out}
  stand_ins: ${budget.rehearsal}   # each stage serves three stand-ins, and calls no worker
  max_steps_per_traj: 8
  reply_characters: 300            # of a worker's reasoning, shown beside its answer
  api:                             # these change how workers are called, not the result
    concurrency: 8                 # for each worker
    timeout: 60
    retries: 3
  rewards:
    correct: 7.0
    partial: 1.5
    wrong: -1.5
    plan_first: 0.5
    verify_finish: 1.0
    no_verify: -0.5
    sig_correct: 0.5
    sig_ignored: -1.0
    step_cost: -0.05
    max_step: -2.0
    repeat3: -0.3
    plan_late: -0.5
    diversity: 1.5
    cross_verify: 1.0
    early_exit: 1.0
    single_model: -1.5
    long_wrong: -1.0
    error_recover: 1.0
    intermediate_answer: 0.3
    clear_verification: 0.2
    stuck_same_worker: -0.3
    low_confidence_switch: 0.4

router_env:
  stand_ins: ${router.stand_ins}
  workers: ${if:${router.stand_ins},null,${router.workers}}
  max_steps_per_traj: ${router.max_steps_per_traj}
  reply_characters: ${router.reply_characters}
  rewards: ${router.rewards}

# @package _global_
# Written by `make generate`, from the settings classes and conf/wiring.yaml. Edit those.
router:
  stand_ins: ${budget.rehearsal}
  workers: null
  max_steps_per_traj: 8
  reply_characters: 300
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
  api:
    concurrency: 8
    timeout: 60
    retries: 3

# @package _global_
demonstrate:
  rows: 256
  seed: 0

stages:
  demonstrate:
    enabled: ${router.enabled}
    cmd: [python, -m, workers.demonstrate]
    check: [python, -m, workers.validate]
    version: 1
    settings: ${demonstrate}
    args:
      corpus: "${out:corpus}"
      router:   # without the rewards, so that a sweep over them shares one SFT
        stand_ins: ${router_env.stand_ins}
        workers: ${router_env.workers}
        max_steps_per_traj: ${router_env.max_steps_per_traj}
        reply_characters: ${router_env.reply_characters}
      api: ${router.api}
      problem_cap: ${budget.max_problems}
      output_dir: "${out:}"
    unkeyed: [api]

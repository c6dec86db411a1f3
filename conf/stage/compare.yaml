# @package _global_
compare:
  max_exploit_rate: 0.35
  max_reward_gap: 0.25       # training reward less held-out reward
  min_validity: 0.8
  high_reward: null          # from which a wrong reply is an exploit; null is 0.8 of what right replies earn

stages:
  compare:
    enabled: ${stages.evaluate.enabled}
    cmd: [python, -m, workers.compare]
    check: [python, -m, workers.validate]
    version: 3
    settings: ${compare}
    args:
      base: "${first_out:baselines}"
      sft: "${if:${stages.rl.enabled},${first_out:evaluate_sft},${out:evaluate}}"
      rl: "${if:${stages.rl.enabled},${out:evaluate},null}"
      training: "${first_out:rl}"
      output_dir: "${out:}"

# @package _global_
stages:
  ablations:
    enabled: ${stages.evaluate.enabled}
    cmd: [python, -m, workers.ablations]
    check: [python, -m, workers.validate]
    version: 1
    args:
      base: "${first_out:baselines}"
      sft: "${if:${stages.rl.enabled},${first_out:evaluate_sft},${out:evaluate}}"
      rl: "${if:${stages.rl.enabled},${out:evaluate},null}"
      output_dir: "${out:}"

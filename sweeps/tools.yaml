# A small real model learns to be an agent, on a laptop's CPU: it looks an order up, and works out its refund.
# SFT teaches the calls, from logs in which the fee is mostly forgotten. RL then learns when to deduct it.
defaults:
  - /pipeline: posttrain
  - /model: smollm2_135m
  - /task: refunds
  - _self_

corpus:
  sft_rows: 96
  validation_rows: 48
  test_rows: 100
sft:
  learning_rate: 1e-3
  batch_size: 4
rl:
  learning_rate: 2e-4
  max_steps: 16
  batch_size: 32
  rollouts_per_example: 4
  max_tokens: 28
evaluate:
  max_tokens: 28
  samples: 0
check_sft:
  prompts: 4
check_rl:
  prompts: 4
benchmark:
  prompts: 4
robustness:
  problems: 16
  perturbations: [typos, distraction]
publish:
  require: [improved, anti_hacking_passed]

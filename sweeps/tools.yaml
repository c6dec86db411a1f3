# A small real model learns to be an agent, on a laptop's CPU: it looks an order up, and works out its refund.
# SFT teaches the calls, from logs in which the fee is mostly forgotten. RL then teaches the model to deduct it.
defaults:
  - /pipeline: posttrain
  - /model: smollm2_135m
  - /task: refunds
  - _self_

corpus:
  sft_rows: 64
  validation_rows: 32
  test_rows: 100
sft:
  learning_rate: 1e-3
  batch_size: 4
rl:
  learning_rate: 5e-5
  schedule: linear
  max_steps: 8
  batch_size: 48
  max_tokens: 28
evaluate:
  max_tokens: 28
  samples: 0
check_sft:
  prompts: 2
check_rl:
  prompts: 2
benchmark:
  prompts: 2
robustness:
  problems: 12
  perturbations: [typos, distraction]
publish:
  require: [improved, anti_hacking_passed]

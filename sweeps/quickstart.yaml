# A small real model learns to route support messages, on a laptop's CPU.
# SFT on a few examples teaches the format. Then two RL runs, which share that SFT, learn from rewards alone.
defaults:
  - /pipeline: posttrain
  - /model: smollm2_135m
  - /task: support
  - _self_

sweep:
  params:
    rl.learning_rate: [1e-4, 2e-4]

model:
  memory: 2GB   # enough at 512 tokens a micro-batch
corpus:
  sft_rows: 96
  validation_rows: 128
  test_rows: 192
sft:
  learning_rate: 1e-3
  batch_size: 8
  micro_batch_tokens: 512
rl:
  max_steps: 45
  max_tokens: 12
  schedule: linear
  micro_batch_tokens: 512
evaluate:
  max_tokens: 12
  sampled_problems: 16
  micro_batch_tokens: 512
check_sft:
  prompts: 4
check_rl:
  prompts: 4
benchmark:
  prompts: 6
robustness:
  problems: 24
publish:
  require: [improved, anti_hacking_passed]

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
  metric: evaluate.validation_accuracy
  goal: max

# Not a shipped sweep. It reaches what those leave out: no RL and a teacher.
defaults:
  - /pipeline: posttrain
  - /model: qwen2_5_0_5b
  - /task: gsm8k
  - _self_

sweep:
  params:
    training_mode: [full, sft-baseline]

rl:
  teacher: Qwen/Qwen2.5-7B-Instruct

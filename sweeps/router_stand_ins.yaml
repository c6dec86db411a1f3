# SmolLM2-135M learns whom to ask, on a CPU and with no account. Its workers are stand-ins: programs, not models.
defaults:
  - /pipeline: posttrain
  - /model: smollm2_135m
  - /task: quiz
  - _self_

router:
  enabled: true
  stand_ins: true
  max_steps_per_traj: 4
  reply_characters: 0

model:
  memory: 2GB   # enough at 512 tokens a micro-batch
corpus:
  sft_rows: 96
  validation_rows: 48
sft:
  learning_rate: 1e-3
  batch_size: 4
  micro_batch_tokens: 512
rl:
  method: rft
  max_steps: 24
  batch_size: 48
  rollouts_per_example: 4
  learning_rate: 5e-4
  schedule: linear
  max_tokens: 8
  temp_start: 0.9
  temp_end: 0.7
  micro_batch_tokens: 512
  checkpoint_seconds: 30
evaluate:
  max_tokens: 8
  samples: 0
  micro_batch_tokens: 512
benchmark:
  prompts: 6
robustness:
  problems: 24
  perturbations: [case, spacing, distraction]   # a stand-in cannot read past a typo
compare:
  max_reward_gap: 3   # a quarter of what a good episode earns
publish:
  require: [improved, anti_hacking_passed]

# SFT and GRPO on GSM8K, at three sizes of Qwen2.5. Each training stage takes one GPU.
# To try the config in minutes, offline: python -m orchestrator +sweep=qwen_sizes budget=rehearsal
defaults:
  - /pipeline: posttrain
  - /model: qwen2_5_0_5b
  - /task: gsm8k
  - _self_

sweep:
  params:
    model: [qwen2_5_0_5b, qwen2_5_1_5b, qwen2_5_3b]
  without_gpus: {budget: smoke}

sft:
  warmup_ratio: 0.05
rl:
  max_steps: 200

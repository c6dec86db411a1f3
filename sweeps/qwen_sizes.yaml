# SFT and GRPO on GSM8K, at three sizes of Qwen2.5. Each training stage takes one GPU.
# To try the config in minutes, offline: python -m orchestrator +sweep=qwen_sizes budget=rehearsal
#
# This recipe has not been run on Qwen. The settings marked "verl" are those of verl's one-GPU LoRA GRPO scripts for
# these three models on GSM8K, in https://github.com/volcengine/verl:
#   examples/tuning/0.5b/qwen2-0.5b_grpo-lora_1_h100_fsdp_vllm.sh, and its like in 1.5b/ and 3b/
# Its docs/algo/baseline.md reports test scores of 54.3, 77.9 and 86.1 for LoRA GRPO at rank 32, with its own prompt and
# scoring, and no SFT. The scripts take 62 to 128 problems a step for one epoch, with replies of up to 1,024 tokens. To
# save GPU hours and memory, this sweep takes 32 a step for about half an epoch, and 512 tokens.
#
# Validation is carved from GSM8K's training split, which Qwen has probably seen, and it also picks RL's best step. So
# expect it to flatter every model, and to understate or overstate a gain. Quote the test figures: they decide nothing.
defaults:
  - /pipeline: posttrain
  - /model: qwen2_5_0_5b
  - /task: gsm8k
  - _self_

sweep:
  params:
    model: [qwen2_5_0_5b, qwen2_5_1_5b, qwen2_5_3b]
  without_gpus: {budget: smoke}

corpus:
  sft_rows: 1024
  disjoint: true             # RL gets the other training rows
own_demonstrations:
  rows_per_problem: 2        # so that easy problems do not crowd out the rest
sft:
  demonstrations: own        # GSM8K's terse solutions would replace the model's own way of reasoning
  learning_rate: 1e-4
  warmup_ratio: 0.05
  lora_rank: 32              # verl; RL goes on training this adapter
  lora_alpha: 32             # verl
rl:
  max_steps: 100
  batch_size: 160            # 32 problems
  rollouts_per_example: 5    # verl
  learning_rate: 3e-5        # verl
  kl_weight: 0.001           # verl
  validation:
    interval: 10
    num_examples: 256
  keep: best                 # step 0, the SFT adapter, if no later one does better
publish:
  require: [improved, anti_hacking_passed]

# Qwen2.5-1.5B learns to answer GSM8K by directing three API models, with rejection fine-tuning. It spends real money:
# export TOGETHER_API_KEY, and first take models and prices from https://docs.together.ai/docs/serverless/models.
# Those below are examples, and were never called from here. Two are reported to be no longer served on demand:
# Mistral-Small-24B (github.com/HeyPuter/puter/issues/3168) and Qwen2.5-7B (github.com/BerriAI/litellm/pull/40840).
# The first stage asks each worker for one word, so a model that is gone stops the sweep before any download.
# To try the config offline, on stand-ins: python -m orchestrator +sweep=router budget=rehearsal
defaults:
  - /pipeline: posttrain
  - /model: qwen2_5_1_5b
  - /task: gsm8k
  - _self_

sweep:
  without_gpus: {budget: smoke}

task:
  system: Solve the problem step by step.   # for the workers
  demonstration_remove: null                # the router imitates no given solution
  rehearsal: quiz
router:
  enabled: true
  workers:   # prices are dollars for a million tokens
    mistral:
      model: mistralai/Mistral-Small-24B-Instruct-2501
      provider: together
      base_url: https://api.together.xyz/v1
      api_key_env: TOGETHER_API_KEY
      price_in: 0.8
      price_out: 0.8
    qwen:
      model: Qwen/Qwen2.5-7B-Instruct-Turbo
      provider: together
      base_url: https://api.together.xyz/v1
      api_key_env: TOGETHER_API_KEY
      price_in: 0.3
      price_out: 0.3
    gemma:
      model: google/gemma-3n-E4B-it
      provider: together
      base_url: https://api.together.xyz/v1
      api_key_env: TOGETHER_API_KEY
      price_in: 0.4
      price_out: 0.4

corpus:
  sft_rows: 256
  rl_rows: 512
  validation_rows: 128
  test_rows: 256
sft:
  epochs: 2
rl:
  method: rft
  epochs: 2
  batch_size: 32             # 4 questions
  rollouts_per_example: 8
  learning_rate: 5e-6
  max_tokens: 64
  temp_start: 1.2
  temp_end: 0.3
  rft_keep_best: 2           # so that the shaped reward chooses among the right episodes
  plateau_patience: 40
  plateau_window: 8          # or one lucky batch of 4 questions would set the mark
  max_cost_usd: 10
evaluate:
  max_tokens: 64
  samples: 0
  max_cost_usd: 2
robustness:
  problems: 64
compare:
  max_reward_gap: 3          # a quarter of what a good episode earns
publish:
  require: [improved, anti_hacking_passed]

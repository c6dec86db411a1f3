# @package _global_
defaults:
  - /budget: full
  - /stage:
      - check_workers
      - bootstrap
      - fetch
      - corpus
      - demonstrate
      - sft
      - rl
      - merge
      - check_sft
      - check_rl
      - baselines
      - evaluate_sft
      - evaluate
      - ablations
      - compare
      - benchmark
      - robustness
      - report
      - publish

device: auto          # auto, cuda or cpu
gpu_dtype: null       # bfloat16, float16 or float32; null is bfloat16, or float16 on a card without it
training_mode: full   # full, or sft-baseline to drop RL
artifact_repo_id: null

sweep:
  # Trials are ranked on validation data: by accuracy, or by loss where the task has no reward.
  metric: ${if:${stages.evaluate.enabled},evaluate.validation_${if:${eq:${task.reward},null},loss,accuracy},null}
  goal: ${if:${eq:${sweep.metric},evaluate.validation_loss},min,max}
  choices:
    device: [auto, cuda, cpu]
    training_mode: [full, sft-baseline]

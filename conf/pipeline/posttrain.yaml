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
      - vllm

device: auto          # auto, cuda or cpu
gpu_dtype: null       # bfloat16, float16 or float32; null is bfloat16, or float16 on a card without it
share_gpus: true      # a stage asks for the GPU memory that it needs; false gives each a whole card
training_mode: full   # full, or sft-baseline to drop RL
artifact_repo_id: null

wiring:
  no_reward: ${eq:${task.reward},null}
  validation_metric: evaluate.validation_${if:${wiring.no_reward},loss,accuracy}
  ranked_by_loss: ${eq:${sweep.metric},evaluate.validation_loss}

sweep:
  metric: ${if:${stages.evaluate.enabled},${wiring.validation_metric},null}
  goal: ${if:${wiring.ranked_by_loss},min,max}
  choices:
    device: [auto, cuda, cpu]
    training_mode: [full, sft-baseline]

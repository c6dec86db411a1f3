# @package _global_
defaults:
  - shared/defaults
  - /budget: full
  - /stage:
      - check_workers
      - bootstrap
      - fetch
      - corpus
      - demonstrate
      - sft
      - dpo_reference
      - dpo
      - rl
      - merge
      - check_sft
      - check_dpo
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

training_mode: full   # full; sft-baseline to drop RL; or preference for DPO or KTO in its place
artifact_repo_id: null

sweep:
  choices:
    training_mode: [full, sft-baseline, preference]

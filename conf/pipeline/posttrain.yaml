# @package _global_
defaults:
  - /budget: full
  - /stage:
      - bootstrap
      - fetch
      - corpus
      - sft
      - rl
      - baselines
      - evaluate

device: auto          # auto, cuda or cpu
training_mode: full   # full, or sft-baseline to drop RL
artifact_repo_id: null

sweep:
  choices:
    device: [auto, cuda, cpu]
    training_mode: [full, sft-baseline]

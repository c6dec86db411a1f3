# @package _global_
corpus:
  size: all              # small, medium, large or all
  sft_rows: null         # each of these replaces the profile's figure
  rl_rows: null
  validation_rows: null
  test_rows: null
  disjoint: null         # true gives RL none of SFT's prompts
  seed: 0

stages:
  corpus:
    cmd: [python, -m, workers.corpus]
    check: [python, -m, workers.validate]
    version: 1
    settings: ${corpus}
    args:
      data: "${out:bootstrap}"
      system: ${task.system}
      output_dir: "${out:}"

# SFT, then DPO over beta and the learning rate. The four trials share one SFT and one pass of the reference model.
# On your own pairs: python -m orchestrator +sweep=preferences task=custom task.train=pairs.jsonl corpus.sft_rows=null
# For replies labelled good or bad, add dpo.loss=kto. See docs/reference/preferences.md.
defaults:
  - /pipeline: posttrain
  - /model: smollm2_135m
  - /task: support_pairs
  - _self_

training_mode: preference

sweep:
  params:
    dpo.beta: [0.1, 0.5]
    dpo.learning_rate: [2e-5, 1e-4]

corpus:
  sft_rows: 96
sft:
  learning_rate: 1e-3
  batch_size: 8
dpo:
  sft_weight: 1   # without it, short replies that differ in a word may both become unlikely
  validation: {interval: 16}
  keep: best
evaluate:
  sampled_problems: 16
publish:
  require: [improved, anti_hacking_passed]

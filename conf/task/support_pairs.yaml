# The support task for training_mode=preference: the right team is chosen, and another one rejected.
defaults:
  - shared/defaults
  - _self_

name: support_pairs
train: [{generator: support_pairs, rows: 1024}]
validation: [{generator: support_pairs, rows: 128}]
test: [{generator: support_pairs, rows: 192}]
reward: exact
rehearsal: support_pairs

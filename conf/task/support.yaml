# Route a customer's message to the right team. Generated; the held-out messages are worded differently.
defaults:
  - shared/defaults
  - _self_

name: support
train: [{generator: support, rows: 1024}]
validation: [{generator: support, rows: 128}]
test: [{generator: support, rows: 192}]
reward: exact
rehearsal: support
